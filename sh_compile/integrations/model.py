"""The object that users get: an engine, dressed as a transformers model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from ..backends.bundle import Bundle
from ..backends.torch.runner import TorchRunner
from ..backends.torch.saved.writing import save_folder
from ..compiler import Compiled, CompileOptions, Program
from ..errors import check_count
from ..files import PathLike
from ..frontend.hf.encoder import Encoder
from ..frontend.hf.multimodal import MultimodalEncoder
from ..frontend.hf.seq2seq import Seq2SeqEncoder
from ..ops.attention import precise
from ..passes import pipeline
from ..report import Report
from ..runtime import Cache, Engine, Pin, RecallEngine, check_pin
from .embeddings import Named
from .generate import BudgetedGenerationMixin, one_cache
from .inputs import check_tokens, next_labels, real_rows
from .loading import find_processor, find_tokenizer, save_settings


@dataclass
class Output(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor | None, ...] | None = None

    @property
    def past_key_values(self) -> Cache | None:
        return self.cache

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__("cache" if key == "past_key_values" else key)

    def get(self, key: str, default: Any = None) -> Any:
        return super().get("cache" if key == "past_key_values" else key, default)


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass through the logits an error, where it would silently skip them."""

    @staticmethod
    def forward(context: Any, logits: Tensor, weight: Tensor) -> Tensor:
        context.mark_dirty(logits)
        return logits

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "gradients are not supported: a fixed-budget cache is overwritten as it goes. "
            "Train the original model."
        )


class BudgetedModel(PreTrainedModel, BudgetedGenerationMixin):
    """A decoder with a fixed-budget cache, from ``transform``, ``load`` or ``load_onnx``."""

    def __init__(
        self,
        engine: Engine,
        report: Report,
        config: PreTrainedConfig,
        generation_config: GenerationConfig,
        encoder: Encoder | None = None,
        compiled: Compiled | None = None,
    ) -> None:
        """A folder has an engine, a report and a front, but nothing else of what was compiled."""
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
        self.encoder = encoder
        self.multimodal = encoder if isinstance(encoder, MultimodalEncoder) else None
        self.eval()

    @staticmethod
    @functools.cache
    def for_type(model_type: str) -> type[BudgetedModel]:
        """A subclass named like the original, as ``pipeline`` knows its models only by name."""
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, BudgetedModel.__name__)
        members = {"__qualname__": "BudgetedModel", "__module__": __name__}
        return type(name, (BudgetedModel,), members)

    @staticmethod
    def kind(config: PreTrainedConfig, encoder: Encoder | None) -> type[BudgetedModel]:
        if not isinstance(encoder, Seq2SeqEncoder):
            return BudgetedModel.for_type(config.model_type)
        from .encoder_decoder import BudgetedEncoderDecoder  # which is built on this class

        return BudgetedEncoderDecoder.like(encoder.model.__class__)

    @staticmethod
    def build(program: Program, settings: CompileOptions, repack: bool = False) -> BudgetedModel:
        compiled = program.build(settings, repack)
        about = program.model.description
        settled = compiled.engine, compiled.report, about.config, about.generation_config
        return BudgetedModel.kind(about.config, compiled.encoder)(
            *settled, compiled.encoder, compiled
        )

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
        """An empty cache for so many sequences. Each one's first ``pin`` tokens will stay."""
        check_count("batch_size", batch_size)
        self.check_original()
        cache = self.engine.new_cache(batch_size)
        self.engine.pin(cache, check_pin(pin, batch_size))
        return cache

    def recall(self, cache: Cache, query_ids: Tensor, attention_mask: Tensor | None = None) -> None:
        """Bring back the evicted text that each row's query calls for. Then feed the question."""
        if not isinstance(self.engine, RecallEngine):
            raise ValueError("this model keeps no token ids: transform it with recall=True")
        self.check_original()
        tokens, mask = check_tokens(query_ids, attention_mask, self.engine.bounds.vocab_size)
        cache = self.engine.check_cache(cache, len(tokens))
        self.engine.recall(cache, real_rows(tokens, mask[:, -tokens.shape[1] :]))

    def load_cache(self, path: PathLike) -> Cache:
        """Read what ``cache.save`` wrote for the same model and settings."""
        self.check_original()
        return self.engine.load_cache(path)

    def check_original(self, quickly: bool = False) -> None:
        """Raise if the model given to ``transform`` has changed in a way that the graph misses."""
        if self.compiled is None:
            return
        if quickly:
            self.compiled.watch.check_quickly()
        else:
            self.compiled.watch.check_fully()

    @torch.compiler.disable  # the steps are compiled already, and the rest is the host's work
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
        generating: Named | None = None,
        **others: Any,
    ) -> Output | tuple[Any, ...]:
        """Add tokens to ``cache``, or to a new one, and return their logits and the cache.

        ``attention_mask`` covers the new tokens, or the whole history as in transformers. Padding
        gets logits of zero. ``logits_to_keep=n`` keeps each row's last n real tokens. ``labels``
        gives the mean loss of each real token's prediction of the next, without gradients.
        ``output_hidden_states`` gives the last layer's, after a None for each of the others.
        """
        check_count("logits_to_keep", logits_to_keep, least=0)
        engine = self.engine
        cache = one_cache(cache, past_key_values)
        if not generating:
            given = inputs_embeds if input_ids is None else input_ids
            is_one_token = isinstance(given, Tensor) and given.shape[1:2] == (1,)
            self.check_original(quickly=cache is not None and is_one_token)
        offsets = (
            []
            if cache is None or generating
            else [r.offset for r in engine.check_cache(cache).rows]
        )
        tokens, mask, vectors = generating or self._name(
            input_ids, attention_mask, inputs_embeds, others, offsets
        )
        if output_hidden_states and not engine.runner.optional_io.hidden:
            raise ValueError(
                "output_hidden_states is not supported: it needs a decoder-only transformers model"
            )
        earlier, mask = mask.split([mask.shape[1] - tokens.shape[1], tokens.shape[1]], 1)
        if labels is not None and logits_to_keep:
            raise ValueError("labels needs the logits of all tokens: leave out logits_to_keep")
        targets = None if labels is None else next_labels(labels, mask, engine.bounds.vocab_size)
        if cache is not None and use_cache is False:
            raise ValueError("use_cache=False contradicts the cache that was given")
        if cache is None and not mask.any(1).all():
            raise ValueError("the prompt is empty: attention_mask hides every token of a row")
        rows = len(tokens)
        cache = engine.new_cache(rows) if cache is None else engine.check_cache(cache, rows)
        if earlier.numel() and earlier.sum(1).tolist() != cache.seen:
            raise ValueError(
                f"attention_mask counts {earlier.sum(1).tolist()} earlier tokens, but the cache "
                f"has seen {cache.seen}"
            )
        vectors = replace(vectors, wants_hidden=True) if output_hidden_states else vectors
        logits = engine.feed(cache, tokens, mask, logits_to_keep, vectors)
        hidden_states = None
        if output_hidden_states:
            logits, last = (
                x.clone() for x in logits.tensor_split([-engine.runner.optional_io.hidden], 2)
            )
            layers = getattr(self.config.get_text_config(), "num_hidden_layers", 0)
            hidden_states = *[None] * layers, last.to(self.dtype)
        if not generating:
            _keep_last_logits(cache, logits, mask, logits_to_keep)
        elif not mask.any(1).all():
            _fill_in_last_logits(cache, logits)
        trained = (p for p in self.parameters() if p.requires_grad)
        if torch.is_grad_enabled() and (weight := next(trained, None)) is not None:
            logits = _NoGradient.apply(logits, weight)
        loss = None if targets is None else mean_loss(logits, targets)
        output = Output(loss, logits, None if use_cache is False else cache, hidden_states)
        return output.to_tuple() if return_dict is False else output

    def train(self, mode: bool = True) -> BudgetedModel:
        if mode:
            raise ValueError(
                "training is not supported, as there are no gradients: train the original"
            )
        return super().train(False)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> BudgetedModel:
        """``to``, ``cuda``, ``half`` and so on end here. They would change the user's weights."""
        probe = convert(torch.empty(0, device=self.device, dtype=self.dtype))
        if (probe.device, probe.dtype) != (self.device, self.dtype):
            raise ValueError(
                f".to() cannot move a transformed model from {self.dtype} on {self.device} to "
                f"{probe.dtype} on {probe.device}: move the original, and then transform it"
            )
        return self

    def save_pretrained(
        self,
        save_directory: PathLike,
        tokenizer: Any = None,
        example: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a folder for ``sh_compile.load``: the graph, its weights and compiled code.

        ``tokenizer`` and ``example`` are as in ``export_onnx``.
        """
        if not isinstance(runner := self.engine.runner, TorchRunner):
            raise ValueError("save_pretrained is for the torch back end: copy an export's folder")
        source = self.as_bundle(tokenizer, example)
        if self.compiled is not None:  # the weights are copied anyway
            repacked = pipeline.repack(self.compiled.graph)
            policy = self.compiled.policy
            runner = TorchRunner.of(repacked, runner.layout, policy, runner.backend)
        save_folder(save_directory, source, runner)

    def as_bundle(self, tokenizer: Any, example: Mapping[str, Any] | None = None) -> Bundle:
        """For a folder to be written from."""
        if self.ranks is not None:
            raise ValueError("a sharded model cannot be exported or saved: transform it whole")
        self.check_original()
        encoder = self.encoder if self.engine.layout.recall is None else None
        if example is not None and encoder is None:
            raise ValueError("example is for a model with towers or an encoder, and without recall")
        if example is not None and not isinstance(example, Mapping):
            raise ValueError("example must be what a processor returns: tensors by name")
        processor = encoder and find_processor(self.name_or_path)
        tokenizer = tokenizer or find_tokenizer(self.name_or_path)
        settings = [self.generation_config, self.config, *filter(None, [processor, tokenizer])]

        def add_files(folder: Path) -> None:
            save_settings(folder, *settings)

        given = dict(example) if example else None
        return Bundle(self.name_or_path, self.engine, self.report, add_files, encoder, given)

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


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    flat = logits.flatten(0, 1).to(precise(logits.dtype))
    return torch.nn.functional.cross_entropy(flat, targets.flatten().to(flat.device))


def _keep_last_logits(cache: Cache, logits: Tensor, mask: Tensor, kept: int) -> None:
    """So that ``generate`` can go on from a prompt that the cache has read to its end."""
    for row, real in enumerate(mask.numpy()):
        if real.any():
            cache.note(row, logits=logits[row, -1 if kept else real.nonzero()[0][-1]].clone())


def _fill_in_last_logits(cache: Cache, logits: Tensor) -> None:
    for number, row in enumerate(cache.rows):
        if row.logits is not None:
            logits[number, -1] = row.logits
