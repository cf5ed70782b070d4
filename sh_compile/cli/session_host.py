"""The host of an exported folder, without torch."""

import functools
import random
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..files import parse_json
from ..generation import GENERATION_CONFIG, TOKENIZER, Tokenizer, unknown_defaults
from ..layout.formats.onnx_manifest import OnnxManifest
from ..progress import stage
from ..runtime import Cache, Engine
from ..session import Session
from . import folders
from .conversation import Show, Write, sampling


class SessionHost:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.seeds = random.Random(args.seed)

    @staticmethod
    def suits(args: Namespace) -> bool:
        """Other devices, tokenizers and settings take torch and transformers."""
        if not folders.is_ours(args.model):
            return False
        if not isinstance(manifest := folders.checked_manifest(args), OnnxManifest):
            return False
        plain = args.device == "cpu" and TOKENIZER in manifest.files and not args.trust_remote_code
        config = parse_json(Path(args.model, GENERATION_CONFIG))
        return plain and isinstance(config, dict) and not unknown_defaults(config)

    def share(self, read: Callable[[], str]) -> str:
        return read()

    def broadcast(self, value: Any) -> Any:
        return value

    def tokenizer(self) -> Tokenizer:
        assert self.session.tokenizer is not None
        return self.session.tokenizer

    def engine(self) -> Engine:
        return self.session.engine

    def generation_config(self) -> dict[str, Any]:
        return parse_json(Path(self.args.model, GENERATION_CONFIG))

    def writer(self) -> Write:
        return self._write

    @functools.cached_property
    def session(self) -> Session:
        with stage(f"Loading {self.args.model}"):
            return Session(self.args.model, modified=self.args.modified)

    def _write(self, history: list[int], cache: Cache, show: Show) -> list[int]:
        options = sampling(self.args) | {"seed": self.seeds.getrandbits(64)}
        for text in (stream := self.session.stream(history, cache=cache, **options)):
            show(text)
        return stream.result.ids
