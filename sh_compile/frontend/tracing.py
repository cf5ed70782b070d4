"""How a model is called while it is traced, and what to fall back on when that fails."""

import contextlib
from collections.abc import Mapping
from types import FrameType
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from ..errors import UnsupportedModelError
from . import lines, loops, patches, scratch
from .compiling import IsCompiling, is_library
from .decisions import Decisions
from .decoder import Decoder
from .questions import Questions

ASKS_FOR_VALUES = "its Python code branches or loops on the values in a tensor"


class Tracing:
    """Its ``decoder`` calls a model so that it can be traced. It notes what the calls show."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = Decoder(decoder.model, self._call)
        self._own_call = decoder.call
        self.is_compiling = IsCompiling()
        self.assigned: set[scratch.Assignment] = set()  # by the calls since it was cleared
        self.tested: set[sympy.Basic] = set()  # by the model's own code, in the last call
        # What a trace may ask for:
        self.forced: Mapping[sympy.Basic, bool] = {}  # answers to conditions on sizes
        self.branches_on_extremes = False
        # What has been fallen back on:
        self.questions: Questions | None = None

    @property
    def decisions(self) -> Decisions | None:
        return None if self.questions is None else self.questions.decisions

    def fall_back(self, error: UnsupportedModelError) -> bool:
        """Change something for another try, and return False if nothing is left that may help."""
        if error.reason == ASKS_FOR_VALUES and self.questions is None:
            self.questions = Questions(self.decoder.model)
            return True
        if error.reason == ASKS_FOR_VALUES and self.questions and self.decisions is None:
            self.questions.decisions = Decisions(self.questions)
            return True
        # As after `if x.isnan().any(): raise`, where the default answer is the unusual one.
        decisions = self.decisions
        if decisions and decisions.made and lines.raised_on_purpose(error.__cause__ or error):
            if (line := decisions.made[-1].line) not in decisions.inverted:
                decisions.inverted.add(line)
                return True
        return False

    def _call(self, model: nn.Module, tokens: Tensor) -> Any:
        self.tested = set()
        with contextlib.ExitStack() as stack:
            stack.enter_context(scratch.restored(model, self.assigned))
            stack.enter_context(patches.calling_model(self.is_compiling))
            stack.enter_context(patches.answering_conditions(self._condition))
            if self.branches_on_extremes:
                stack.enter_context(patches.branching_on_extremes())
            if self.decisions is not None:
                self.decisions.begin()
            if self.questions is not None:
                stack.enter_context(self.questions.answered())
            return self._own_call(model, tokens)

    def _condition(self, condition: torch.SymBool, frame: FrameType) -> bool | None:
        # An export keeps an assertion on a count, and `values.py` judges it.
        if self.decisions and (self.is_compiling.was_asked or not loops.is_assert(frame)):
            if (decided := self.decisions.condition(condition)) is not None:
                return decided
        if is_library(frame):
            return None
        # Tracing takes a size not to be 1, and leaves no guard that would show such a test.
        self.tested.add(condition.node.expr)
        return self.forced.get(condition.node.expr)
