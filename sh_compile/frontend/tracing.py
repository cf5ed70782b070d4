"""How a model is called while it is traced, and what to concede when that fails."""

import builtins
import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from ..errors import UnsupportedModelError
from . import flex
from .compiling import Answer
from .decoder import Decoder
from .questions import Questions

ASKS_FOR_VALUES = "its Python code branches or loops on the values in a tensor"
_PATCHING = threading.RLock()  # or threads could restore each other's patches out of order


class Tracing:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = Decoder(decoder.model, self._call)
        self._own_call = decoder.call
        self.answer = Answer()
        self.questions: Questions | None = None

    def fall_back(self, error: UnsupportedModelError) -> bool:
        """Change something for another try, if there is anything left that may help."""
        if error.reason == ASKS_FOR_VALUES and not (self.questions and self.questions.guesses):
            self.questions = Questions(self.decoder.model, guesses=self.questions is not None)
        elif self.answer.was_asked and not self.answer.admits:
            self.answer.admits = True
            self.questions = None
        else:
            return False
        return True

    @property
    def doubts(self) -> Iterator[str]:
        """What has been conceded, and can only be tried."""
        if self.answer.admits:
            yield (
                "only the path behind is_compiling() can be captured. That it equals the other was "
                "tried, but not proved"
            )
        if self.questions and self.questions.guesses:
            yield (
                "it skips the experts that have no tokens. That this changes no result was tried, "
                "but not proved"
            )

    def _call(self, model: nn.Module, tokens: Tensor) -> Any:
        answered = self.questions.answered() if self.questions else contextlib.nullcontext()
        with (
            _PATCHING,
            self.answer.given(),
            _no_fast_path(),
            _symbolic_len(),
            flex.spelled_out(),
            answered,
        ):
            return self._own_call(model, tokens)


@contextlib.contextmanager
def _no_fast_path() -> Iterator[None]:
    """torch's fused transformer layers would hide their attention in one opaque operation."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _symbolic_len() -> contextlib.AbstractContextManager[object]:
    """Python's ``len`` gives only plain numbers, and would fix the number of rows or tokens."""
    plain = len

    def symbolic(x: Any, /) -> Any:
        return x.shape[0] if type(x) is FakeTensor and x.ndim else plain(x)

    return mock.patch.object(builtins, "len", symbolic)
