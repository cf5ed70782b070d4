"""An encoder-decoder, called as in transformers.

Only the decoder's self-attention has a *budget*, a fixed number of cache slots, and evicts. The
cross-attention keys and values, the *encoder KV*, are kept whole with each sequence of the cache.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.utils import ModelOutput

from ..frontend.hf.seq2seq import Seq2SeqEncoder
from ..runtime import Cache, EncoderKV
from .decoding import Decoding
from .generate import CACHE
from .inputs import one_cache
from .model import BudgetedModel
from .outputs import IGNORED_LABEL, Output, mean_loss


class BudgetedEncoderDecoder(BudgetedModel):
    """Runs the original's encoder once for each sequence, and the compiled decoder after it."""

    # Set by `BudgetedModel`. Its `model` is the transformers model, `encode` runs that model's
    # encoder, and `sources` turns the encoder's output into each row's encoder KV.
    input_encoder: Seq2SeqEncoder

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.main_input_name = self.input_encoder.model.main_input_name

    @property
    def model(self) -> nn.Module:
        """The original's base model, at which Whisper's ``generate`` looks."""
        return self.input_encoder.model.base_model

    def get_encoder(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Return the original's encoder, as this method of ``PreTrainedModel`` does."""
        return self.input_encoder.model.get_encoder()

    @torch.compiler.disable
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        *,
        encoder_outputs: ModelOutput | tuple[Tensor, ...] | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Output | tuple[Any, ...]:
        """Add ``decoder_input_ids`` to a cache, and return their logits and the cache.

        A used cache has its encoder KV, so later calls need not give the encoder's input again.
        """
        # Only `generate` gives `decoding`, its loop's state. `input_ids` is then the decoder's.
        if others.get("decoding") is not None:
            return super().forward(input_ids, **others)
        encoder_input = others.pop(self.main_input_name, input_ids)
        if encoder_outputs is None and encoder_input is not None:
            inputs = {self.main_input_name: encoder_input}
            encoder_outputs = self.input_encoder.encode(inputs, attention_mask)
        if decoder_input_ids is None:
            shift = getattr(self.input_encoder.model, "prepare_decoder_input_ids_from_labels", None)
            if labels is None or shift is None:
                raise ValueError("an encoder-decoder needs decoder_input_ids")
            decoder_input_ids = shift(labels=labels)
        if labels is not None and decoder_attention_mask is not None:
            is_padding = decoder_attention_mask[:, -labels.shape[1] :] == 0
            if (labels[is_padding] != IGNORED_LABEL).any():
                raise ValueError(f"padding gets no logits, so its labels must be {IGNORED_LABEL}")

        cache = one_cache(cache, past_key_values)
        cache = self._with_encoder_kv(cache, encoder_outputs, attention_mask)
        decoded = super().forward(decoder_input_ids, decoder_attention_mask, cache, **others)
        assert isinstance(decoded, Output) and decoded.logits is not None
        output = Output(
            loss=None if labels is None else mean_loss(decoded.logits, labels),
            logits=decoded.logits,
            cache=None if use_cache is False else cache,
        )
        return output.to_tuple() if return_dict is False else output

    def _with_encoder_kv(
        self,
        cache: Cache | None,
        encoder_outputs: ModelOutput | tuple[Tensor, ...] | None,
        mask: Tensor | None,
        copies: int = 1,
    ) -> Cache:
        """Return a cache whose sequences hold their cross-attention keys and values.

        ``generate`` has repeated each row of the encoder's output and mask ``copies`` times.
        """
        if encoder_outputs is None:
            sequences = () if cache is None else self.engine.check_cache(cache).sequences
            if cache is None or not all(sequence.encoder_kv for sequence in sequences):
                raise ValueError(f"an encoder-decoder needs {self.main_input_name} for its encoder")
            return cache
        computed = self.input_encoder.sources(
            encoder_outputs[0][::copies], None if mask is None else mask[::copies]
        )
        new = [EncoderKV([x.to(self.device, self.dtype) for x in kv.arrays]) for kv in computed]
        cache = self.engine.check_cache(cache or self.new_cache(len(new)), len(new))
        old = [sequence.encoder_kv for sequence in cache.sequences]
        for row, (old_kv, new_kv) in enumerate(zip(old, new, strict=True)):
            # `arrays[0]` is the first layer's keys, by which two inputs are told apart.
            if old_kv and not torch.equal(old_kv.arrays[0], new_kv.arrays[0]):
                raise ValueError(
                    f"row {row} of the cache was begun with another input to the encoder"
                )
        for row, (old_kv, new_kv) in enumerate(zip(old, new, strict=True)):
            cache.update_sequence(row, encoder_kv=old_kv or new_kv)
        return cache

    # The parts of `generate` that differ from a decoder's. `_process_prompts` and `_begin` override
    # our `BudgetedGenerationMixin`. The others are hooks of transformers' `GenerationMixin`.

    def _process_prompts(self, inputs: Tensor | None, kwargs: dict[str, Any]) -> Tensor | None:
        """Return the encoder's input, which the encoder checks itself."""
        return inputs if inputs is not None else kwargs.get(self.main_input_name)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """Accept all for now. ``_begin`` refuses the keywords that it does not know."""

    def _prepare_encoder_decoder_kwargs_for_generation(
        self,
        inputs_tensor: Tensor,
        model_kwargs: dict[str, Any],
        model_input_name: str,
        generation_config: GenerationConfig,
    ) -> dict[str, Any]:
        """Run the encoder before the decoding loop, and add its output to the keywords."""
        inputs = {model_input_name: inputs_tensor}
        encoder_outputs = self.input_encoder.encode(inputs, model_kwargs.get("attention_mask"))
        return model_kwargs | {"encoder_outputs": encoder_outputs}

    # Its name in later versions of transformers.
    _prepare_text_encoder_decoder_kwargs_for_generation = (
        _prepare_encoder_decoder_kwargs_for_generation
    )

    def _begin(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Decoding:
        """Put the encoder KV into the cache, and then prefill the decoder's prompts."""
        config = kwargs["generation_config"]
        copies = max(config.num_beams or 1, config.num_return_sequences or 1)
        encoder_outputs = kwargs.pop("encoder_outputs")
        encoder_mask = kwargs.pop("attention_mask", None)
        kwargs[CACHE] = self._with_encoder_kv(
            kwargs.get(CACHE), encoder_outputs, encoder_mask, copies
        )
        kwargs["attention_mask"] = kwargs.pop("decoder_attention_mask", None)
        decoding = super()._begin(input_ids, kwargs)
        kwargs["encoder_outputs"] = encoder_outputs  # for the result of `generate`
        return decoding
