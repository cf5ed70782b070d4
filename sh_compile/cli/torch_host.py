"""The host of any model or folder, with torch and transformers."""

import contextlib
import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import TextStreamer

from ..integrations.model import BudgetedModel
from ..integrations.tokenizing import TransformersTokenizer
from ..runtime import Cache, Engine
from . import folders, models, parallel
from .conversation import Show, Write, sampling


@contextlib.contextmanager
def torch_host(args: Namespace) -> Iterator["TorchHost"]:
    with parallel.joined(args) if args.tensor_parallel else contextlib.nullcontext():
        yield TorchHost(args)


class TorchHost:
    def __init__(self, args: Namespace) -> None:
        self.args = args

    def share(self, read: Callable[[], str]) -> str:
        return parallel.on_first_rank(read)

    def broadcast(self, value: Any) -> Any:
        return parallel.from_first_rank(value)

    def tokenizer(self) -> TransformersTokenizer:
        return TransformersTokenizer(self._theirs)

    @functools.cached_property
    def _theirs(self) -> Any:
        return models.load_tokenizer_early(self.args)

    def engine(self) -> Engine:
        return self._model.engine

    def generation_config(self) -> dict[str, Any]:
        return self._model.generation_config.to_diff_dict()

    def writer(self) -> Write:
        lm = self._model
        options = sampling(self.args) | {"num_beams": 1}
        if lm.generation_config.pad_token_id is None:
            options["pad_token_id"] = self._theirs.eos_token_id
        if self.args.seed is not None:
            torch.manual_seed(self.args.seed)

        def write(history: list[int], cache: Cache, show: Show) -> list[int]:
            tokens = torch.tensor([history])
            streamer = _Streamer(self._theirs, show)
            given = {
                "attention_mask": torch.ones_like(tokens),
                "cache": cache,
                "streamer": streamer,
            }
            return lm.generate(tokens, **given, **options)[0, len(history) :].tolist()

        return write

    @functools.cached_property
    def _model(self) -> BudgetedModel:
        if folders.is_ours(self.args.model):
            return models.load_folder(self.args)
        load = parallel.load_sharded if self.args.tensor_parallel else models.load_transformed
        return load(self.args, models.settings_of(self.args))


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Show) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.show(text)
