"""Run a whole sequence with nothing evicted, and keep what each attention site saw."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from ..compiler import Program
from ..ops import experts
from ..ops.attention import attention
from ..passes import whole_sequence


@dataclass
class Recording:
    inputs: tuple[Tensor, ...]  # queries, keys and values, [tokens, heads, width] each
    form: dict[str, Any]
    output: Tensor


class _Recorder(fx.Interpreter):
    def __init__(self, gm: fx.GraphModule) -> None:
        super().__init__(gm)
        self.recordings: list[Recording] = []

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().get_attr(target, args, kwargs).detach()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is experts.EXPERT_LINEAR:
            return experts.grouped_linear(*args)  # the same, but with a gradient
        if target is not attention:
            return super().call_function(target, args, kwargs)
        # Recomputed for the gradient, so that only one layer's scores exist at a time.
        output, normalizer = checkpoint(attention, *args, use_reentrant=False, **kwargs)
        if torch.is_grad_enabled() and not output.requires_grad:
            output = output.detach().requires_grad_()
        self.recordings.append(Recording(tuple(x.detach() for x in args), dict(kwargs), output))
        return output, normalizer


def record(program: Program, tokens: Tensor, pick: Tensor) -> tuple[Tensor, list[Recording]]:
    """The logits at ``pick`` for ``tokens`` [T], and a recording of each site."""
    recorder = _Recorder(program.step)
    logits, _ = recorder.run(*whole_sequence(program.step, tokens, pick))
    return logits, recorder.recordings
