"""The object that users get: an engine with the interface of a transformers model.

The cache has a *budget*, a fixed number of slots for each KV head, and evicts to stay within it.
*Recall* brings evicted text back, and a *pin* keeps a sequence's first tokens from being evicted.
An *engine* runs the compiled model on a cache of fixed size.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..compiler import Compiled
from ..errors import check_count
from ..files import PathLike
from ..frontend.hf.encoder import Encoder
from ..frontend.hf.multimodal import MultimodalEncoder
from ..report import Report
from ..runtime import Cache, Engine, Pin, pin_per_row
from .decoding import Decoding
from .generate import BudgetedGenerationMixin
from .input_processor import InputProcessor
from .inputs import check_tokens, one_cache, unpadded_rows
from .outputs import NoGradient, Output, mean_loss, shift_labels
from .saving import SavingMixin


class BudgetedModel(SavingMixin, PreTrainedModel, BudgetedGenerationMixin):
    """A decoder with a fixed-budget cache, from ``transform``, ``load`` or ``load_onnx``."""

    def __init__(
        self,
        engine: Engine,
        report: Report,
        *,
        config: PreTrainedConfig,
        generation_config: GenerationConfig,
        encoder: Encoder | None = None,
        compiled: Compiled | None = None,
    ) -> None:
        """``encoder`` runs before the decoder. ``compiled`` is None for a model from a folder."""
        super().__init__(PreTrainedConfig())  # the model's own may ask for kernels that we lack
        self.config = copy.deepcopy(config)
        self.name_or_path = config.name_or_path
        self.generation_config = copy.deepcopy(generation_config)
        self.generation_config.use_cache = True
        self.generation_config.cache_implementation = None
        self.engine = engine
        self.report = report
        self.compiled = compiled
        self.graph_module = compiled.graph if compiled else None
        self.ranks = compiled.ranks if compiled else None
        self.input_encoder = encoder
        multimodal = encoder if isinstance(encoder, MultimodalEncoder) else None
        self.input_processor = InputProcessor(engine, multimodal)
        self.eval()

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @property
    def device(self) -> torch.device:
        return torch.device(self.engine.device.name)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.engine.layout.dtype)

    def new_cache(self, batch_size: int = 1, pin: Pin = 0) -> Cache:
        """Return an empty cache for so many sequences. Each one's first ``pin`` tokens stay."""
        check_count("batch_size", batch_size)
        self.engine.watch.check_fully()
        return self.engine.new_cache(batch_size, pin_per_row(pin, batch_size))

    def load_cache(self, path: PathLike) -> Cache:
        """Read what ``cache.save`` wrote for the same model and settings."""
        self.engine.watch.check_fully()
        return self.engine.load_cache(path)

    def recall(self, cache: Cache, query_ids: Tensor, attention_mask: Tensor | None = None) -> None:
        """Bring back the evicted text that each row's query calls for. Then feed the question."""
        if self.engine.recaller is None:
            raise ValueError(
                "this model does not recall: it was transformed with recall=False, or its report "
                "says why it cannot"
            )
        self.engine.watch.check_fully()
        tokens, mask = check_tokens(query_ids, attention_mask, self.engine.bounds.vocab_size)
        cache = self.engine.check_cache(cache, len(tokens))
        queries = unpadded_rows(tokens, mask[:, -tokens.shape[1] :])
        self.engine.recaller.recall_for_queries(cache, queries)

    @torch.compiler.disable  # the steps are compiled already, and the rest is plain Python
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: int = 0,
        *,
        past_key_values: Cache | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        decoding: Decoding | None = None,
        **others: Any,
    ) -> Output | tuple[Any, ...]:
        """Add tokens to ``cache``, or to a new one, and return their logits and the cache.

        Args:
            attention_mask: For the new tokens, or for the whole history as in transformers.
                Padding gets logits of zero.
            logits_to_keep: If not 0, keep the logits of each row's last so many real tokens.
            labels: Adds the mean loss of each real token's prediction of the next one.
            output_hidden_states: Adds the last layer's, after a None for each other layer.
            decoding: Only ``generate`` gives this, and ``input_ids`` is then the whole history.
            **others: A vision-language model's images, as its processor returns them.
        """
        if decoding is not None:
            assert input_ids is not None
            return Output(logits=decoding.next_logits(input_ids)[:, None], cache=decoding.cache)

        check_count("logits_to_keep", logits_to_keep, least=0)
        cache = one_cache(cache, past_key_values)
        if cache is not None and use_cache is False:
            raise ValueError("use_cache=False contradicts the cache that was given")
        if labels is not None and logits_to_keep:
            raise ValueError("labels needs the logits of all tokens: leave out logits_to_keep")
        engine = self.engine
        if output_hidden_states and not engine.runner.optional_io.hidden:
            raise ValueError(
                "output_hidden_states is not supported: it needs a decoder-only transformers model"
            )
        given = inputs_embeds if input_ids is None else input_ids
        if cache is not None and isinstance(given, Tensor) and given.shape[1:2] == (1,):
            engine.watch.check_quickly()  # a decode step of the caller's own loop
        else:
            engine.watch.check_fully()
        sequences = () if cache is None else engine.check_cache(cache).sequences
        tokens, whole_mask, embeddings = self.input_processor.process(
            input_ids,
            attention_mask,
            inputs_embeds=inputs_embeds,
            keywords=others,
            rope_offsets=[sequence.rope_offset for sequence in sequences],
        )
        mask = whole_mask[:, -tokens.shape[1] :]
        targets = None if labels is None else shift_labels(labels, mask, engine.bounds.vocab_size)
        cache = self._cache_for(cache, mask, earlier_mask=whole_mask[:, : -tokens.shape[1]])

        logits = engine.feed(
            cache,
            tokens,
            mask,
            logits_to_keep,
            embeddings,
            with_hidden_states=bool(output_hidden_states),
        )
        hidden_states = None
        if output_hidden_states:
            logits, hidden_states = self._split_hidden_states(logits)
        _keep_last_logits(cache, logits, mask, logits_to_keep)
        logits = self._refusing_gradients(logits)
        output = Output(
            loss=None if targets is None else mean_loss(logits, targets),
            logits=logits,
            cache=None if use_cache is False else cache,
            hidden_states=hidden_states,
        )
        return output.to_tuple() if return_dict is False else output

    def _cache_for(self, cache: Cache | None, mask: Tensor, earlier_mask: Tensor) -> Cache:
        """Return the call's cache, after checking it against the masks of new and past tokens."""
        if cache is None:
            if not mask.any(1).all():
                raise ValueError("the prompt is empty: attention_mask hides every token of a row")
            cache = self.engine.new_cache(len(mask))
        self.engine.check_cache(cache, len(mask))
        if earlier_mask.numel() and earlier_mask.sum(1).tolist() != cache.seen:
            raise ValueError(
                f"attention_mask counts {earlier_mask.sum(1).tolist()} earlier tokens, but the "
                f"cache has seen {cache.seen}"
            )
        return cache

    def _split_hidden_states(self, results: Tensor) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """Take the last layer's output off the logits, and list it as transformers would."""
        logits, last = results.tensor_split([-self.engine.runner.optional_io.hidden], 2)
        layers = getattr(self.config.get_text_config(), "num_hidden_layers", 0)
        return logits.clone(), (*[None] * layers, last.to(self.dtype, copy=True))

    def _refusing_gradients(self, logits: Tensor) -> Tensor:
        """Return logits whose backward pass raises, if any weight expects a gradient."""
        if not torch.is_grad_enabled():
            return logits
        trained = next((weight for weight in self.parameters() if weight.requires_grad), None)
        # A decode step's logits are a view, which autograd would not let us mark.
        return logits if trained is None else NoGradient.apply(logits.detach(), trained)

    # What a torch module can do, and this one cannot.

    def train(self, mode: bool = True) -> BudgetedModel:
        if mode:
            raise ValueError(
                "training is not supported, as there are no gradients: train the original"
            )
        return super().train(False)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> BudgetedModel:
        """Refuse ``to``, ``cuda``, ``half`` and the like, which would change the user's weights."""
        probe = convert(torch.empty(0, device=self.device, dtype=self.dtype))
        if (probe.device, probe.dtype) != (self.device, self.dtype):
            raise ValueError(
                f".to() cannot move a transformed model from {self.dtype} on {self.device} to "
                f"{probe.dtype} on {probe.device}: move the original, and then transform it"
            )
        return self

    def __copy__(self) -> BudgetedModel:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a transformed model cannot be pickled or deep-copied. Threads may share it; to move "
            "it to another process, use save_pretrained or export_onnx."
        )

    def __repr__(self) -> str:
        return f"BudgetedModel({self.report.model}, {self.report.policy}, {self.device})"


def _keep_last_logits(cache: Cache, logits: Tensor, mask: Tensor, logits_to_keep: int) -> None:
    """Note each row's last logits, so that ``generate`` can go on from just what has been fed."""
    for row, is_real in enumerate(mask.numpy()):
        if is_real.any():
            column = -1 if logits_to_keep else int(is_real.nonzero()[0][-1])
            cache.update_sequence(row, last_logits=logits[row, column].clone())
