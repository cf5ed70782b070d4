"""Export the path that a model takes at some length, and prove what that export cannot show.

An export is of one row, and takes one side of each branch. ``Tracer.prove`` shows that it holds for
each row of a batch, and for any tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from ..errors import HOW_TO_CALL, UnsupportedModelError, first_line
from ..passes import EXAMPLE_LENGTH
from ..report import Limit
from . import lines
from .capture import FIXES_LENGTH, capture, has_extreme_sizes, refuse_replaced_buffers
from .decisions import Decision
from .decoder import Decoder, device_of
from .patches import quietly
from .paths import prove_paths
from .rows import EXAMPLE_ROWS, prove_rows
from .sketch import Example
from .tracing import Tracing


@dataclass(frozen=True)
class Path:
    """The path that a model takes on one row of ``length`` tokens."""

    graph: fx.GraphModule
    length: int
    is_alone: bool  # whether no other length has this path, so that the graph's sizes are fixed
    decisions: Sequence[Decision]  # the branches on the tokens' values that lie on the path


class Tracer:
    """Traces one adapted model, which no trace changes."""

    def __init__(
        self, decoder: Decoder, name: str, limits: Sequence[Limit], original: Decoder | None
    ) -> None:
        """``original`` is the model as the user runs it, or None if its weights are not loaded."""
        self.tracing = Tracing(decoder)
        self.name = name
        self.limits = limits
        self.original = original

    @property
    def asked(self) -> frozenset[Tensor]:
        """The model's tensors whose values its Python code has read to choose a path."""
        questions = self.tracing.questions
        return frozenset(questions.asked if questions else ())

    def trace_first(self) -> Path:
        """Export the path for a short sequence, or refuse the model with the true reason."""
        try:
            return self.trace(EXAMPLE_LENGTH)
        except UnsupportedModelError as error:
            # The model may have kept a mask from a call of just that length.
            if error.reason == FIXES_LENGTH and self._holds_size(EXAMPLE_LENGTH):
                return self.trace(EXAMPLE_LENGTH + 1)
            if self.original is not None and error.operation == "torch.export":
                _check_call(self.original, self.name)
            raise

    def trace(self, length: int, may_be_alone: bool = False) -> Path:
        """Export the path for ``length`` tokens, with as many tries as ``Tracing`` has fallbacks.

        With ``may_be_alone``, a path that holds for just this length is accepted.
        """
        tracing = self.tracing
        is_alone = False
        while True:
            tracing.assigned.clear()
            try:
                graph = capture(tracing.decoder, self.name, self.limits, length, is_fixed=is_alone)
            except UnsupportedModelError as error:
                if may_be_alone and not is_alone and error.reason == FIXES_LENGTH:
                    is_alone = True
                elif not tracing.fall_back(error):
                    raise
                continue
            # As in `self.mask = make_mask(max(T, 2 * size))`. Each side of the `max` is a path of
            # its own, so the model is traced again with `max` as a branch.
            if tracing.assigned and has_extreme_sizes(graph) and not tracing.branches_on_extremes:
                tracing.branches_on_extremes = True
                continue
            refuse_replaced_buffers(graph, tracing.assigned)
            return Path(
                graph, length, is_alone, tracing.decisions.made if tracing.decisions else ()
            )

    def prove(self, path: Path) -> None:
        """Refuse the model unless the path holds for any tokens, and for each row of a batch."""
        has_batches = prove_rows(self.tracing, self.original, self.name, path.length)
        if self.tracing.decisions is not None:
            rows = EXAMPLE_ROWS[0] if has_batches else 1
            shape = Example(rows, path.length, any_rows=has_batches, any_tokens=not path.is_alone)
            prove_paths(self.tracing, path.decisions, self.name, shape)

    def _holds_size(self, size: int) -> bool:
        """Return whether the model keeps a tensor that has a dimension of this size."""
        modules = self.tracing.decoder.modules()
        values = (x for m in modules for x in (*vars(m).values(), *m._buffers.values()))
        return any(isinstance(x, Tensor) and size in x.shape for x in values)


def _check_call(original: Decoder, name: str) -> None:
    """Refuse with the true reason if a trace has failed only because the call itself does."""
    tokens = torch.zeros(1, EXAMPLE_LENGTH, dtype=torch.int64, device=device_of(original))
    try:
        with torch.no_grad(), quietly():
            original(tokens)
    except Exception as error:
        reason = (
            f"it fails on ids of shape {list(tokens.shape)} ({first_line(error)}). {HOW_TO_CALL}"
        )
        raise UnsupportedModelError(name, "forward", reason, lines.of_error(error)) from error
