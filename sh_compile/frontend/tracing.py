"""How a model is called while it is traced, and what to fall back on when the trace fails.

The first try is plain. If the model's code asks for a tensor's values, the next try answers what
follows from constants (``questions.py``). The one after that also chooses answers that depend on
the tokens (``decisions.py``). Each fallback makes tracing slower, and most models need none.
"""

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
    """Wraps a model as ``decoder``, which can be traced, and notes what its calls show."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = Decoder(decoder.model, self._call)
        self._own_call = decoder.call
        self.is_compiling = IsCompiling()
        self.assigned: set[scratch.Assignment] = set()  # the attributes that calls have set
        self.tested: set[sympy.Basic] = set()  # the conditions on sizes in the model's last call
        # Set by whoever traces:
        self.forced: Mapping[sympy.Basic, bool] = {}  # answers to conditions on sizes
        self.branches_on_extremes = False  # whether `max` and `min` of sizes are branches
        # Set by `fall_back`:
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
        # In `if x.isnan().any(): raise`, the default answer of True is the unusual one.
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
        """Answer a condition on sizes that code outside torch tests. None leaves it to torch."""
        # An `assert` on a count is left to the export, which keeps it for `values.py` to judge.
        if self.decisions and (self.is_compiling.was_asked or not loops.is_assert(frame)):
            if (decided := self.decisions.condition(condition)) is not None:
                return decided
        if is_library(frame):
            return None
        # Tracing assumes that a size is not 1, and leaves no guard for `if rows == 1`. So the tests
        # are noted here, for `rows.py`.
        self.tested.add(condition.node.expr)
        return self.forced.get(condition.node.expr)
