"""An encoder-decoder, called as in transformers. Its decoder's self-attention has the budget."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from ..frontend.hf.seq2seq import Seq2SeqEncoder
from ..runtime import Cache, EncoderKV
from .generate import CACHE, one_cache
from .inputs import IGNORED
from .model import BudgetedModel, Output, mean_loss


class BudgetedEncoderDecoder(BudgetedModel):
    own: Seq2SeqEncoder

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert isinstance(self.encoder, Seq2SeqEncoder)
        self.own = self.encoder
        self.main_input_name = self.own.model.main_input_name

    @staticmethod
    @functools.cache
    def like(original: type[PreTrainedModel]) -> type[BudgetedEncoderDecoder]:
        """With the original's name, and any ``generate`` of its own, such as Whisper's."""
        mixins = (c for c in original.__mro__ if issubclass(c, GenerationMixin))
        own = [c for c in mixins if c is not GenerationMixin and not issubclass(c, PreTrainedModel)]
        members = {"__qualname__": "BudgetedEncoderDecoder", "__module__": __name__}
        return type(original.__name__, (*own, BudgetedEncoderDecoder), members)

    @property
    def model(self) -> Any:
        return self.own.model.base_model

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        return self.own.model.get_encoder()

    @torch.compiler.disable
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        *,
        encoder_outputs: Any = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Output | tuple[Any, ...]:
        """Add ``decoder_input_ids`` to a cache. A used one remembers the encoder's input."""
        cache = one_cache(cache, past_key_values)
        if others.get("generating"):
            return super().forward(cache=cache, **others)
        given = others.pop(self.main_input_name, input_ids)
        if encoder_outputs is None and given is not None:
            encoder_outputs = self.own.encode({self.main_input_name: given}, attention_mask)
        if decoder_input_ids is None:
            shift = getattr(self.own.model, "prepare_decoder_input_ids_from_labels", None)
            if labels is None or shift is None:
                raise ValueError("an encoder-decoder needs decoder_input_ids")
            decoder_input_ids = shift(labels=labels)
        if labels is not None and decoder_attention_mask is not None:
            if (labels[decoder_attention_mask[:, -labels.shape[1] :] == 0] != IGNORED).any():
                raise ValueError(f"padding gets no logits, so its labels must be {IGNORED}")
        cache = self._with_sources(cache, encoder_outputs, attention_mask)
        output = super().forward(decoder_input_ids, decoder_attention_mask, cache, **others)
        assert isinstance(output, Output) and output.logits is not None
        loss = None if labels is None else mean_loss(output.logits, labels)
        output = Output(loss, output.logits, None if use_cache is False else cache)
        return output.to_tuple() if return_dict is False else output

    def _with_sources(
        self, cache: Cache | None, encoded: Any, mask: Tensor | None, copies: int = 1
    ) -> Cache:
        """``generate`` has repeated each row ``copies`` times."""
        if encoded is None:
            if cache is None or not all(row.source for row in self.engine.check_cache(cache).rows):
                raise ValueError(f"an encoder-decoder needs {self.main_input_name} for its encoder")
            return cache
        sources = self.own.sources(encoded[0][::copies], None if mask is None else mask[::copies])
        sources = [
            EncoderKV([x.to(self.device, self.dtype) for x in new.arrays]) for new in sources
        ]
        cache = self.engine.check_cache(cache or self.new_cache(len(sources)), len(sources))
        for number, (row, new) in enumerate(zip(cache.rows, sources, strict=True)):
            if row.source and not torch.equal(row.source.arrays[0], new.arrays[0]):
                raise ValueError(
                    f"row {number} of the cache was begun with another input to the encoder"
                )
        for number, (row, new) in enumerate(zip(cache.rows, sources, strict=True)):
            cache.note(number, source=row.source or new)
        return cache

    def _take_in(self, inputs: Tensor | None, kwargs: dict[str, Any]) -> Tensor | None:
        """The encoder checks its own input."""
        return inputs if inputs is not None else kwargs.get(self.main_input_name)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """``_begin`` refuses what it does not know."""

    def _prepare_encoder_decoder_kwargs_for_generation(
        self,
        inputs_tensor: Tensor,
        model_kwargs: dict[str, Any],
        model_input_name: str,
        generation_config: Any,
    ) -> dict[str, Any]:
        given = {model_input_name: inputs_tensor}
        encoded = self.own.encode(given, model_kwargs.get("attention_mask"))
        return model_kwargs | {"encoder_outputs": encoded}

    # Its name in later versions of transformers.
    _prepare_text_encoder_decoder_kwargs_for_generation = (
        _prepare_encoder_decoder_kwargs_for_generation
    )

    def _begin(self, input_ids: Tensor, kwargs: dict[str, Any]) -> None:
        config = kwargs["generation_config"]
        copies = max(config.num_beams or 1, config.num_return_sequences or 1)
        encoded = kwargs.pop("encoder_outputs")
        mask = kwargs.pop("attention_mask", None)
        kwargs[CACHE] = self._with_sources(kwargs.get(CACHE), encoded, mask, copies)
        kwargs["attention_mask"] = kwargs.pop("decoder_attention_mask", None)
        super()._begin(input_ids, kwargs)
        kwargs["encoder_outputs"] = encoded
        if (own := kwargs.pop("attention_mask")) is not None:
            kwargs["decoder_attention_mask"] = own

    def prepare_inputs_for_generation(  # type: ignore[override]
        self, input_ids: Tensor, decoder_attention_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        kwargs["attention_mask"] = decoder_attention_mask
        return super().prepare_inputs_for_generation(input_ids, **kwargs)
