"""How a model is called while it is traced, and what to concede when that fails."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..errors import UnsupportedModelError
from . import patches
from .compiling import IsCompiling
from .decoder import Decoder
from .questions import Questions

ASKS_FOR_VALUES = "its Python code branches or loops on the values in a tensor"


class Tracing:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = Decoder(decoder.model, self._call)
        self._own_call = decoder.call
        self.answer = IsCompiling()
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
        with patches.calling_model(self.answer), answered:
            return self._own_call(model, tokens)
