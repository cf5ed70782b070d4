"""Runs a whole sequence with nothing evicted, and records each site's inputs and output.

A *site* is one attention operation in the model's graph, usually one for each layer.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import Target
from torch.utils.checkpoint import checkpoint

from ..compiler import Program
from ..ops import experts
from ..ops.attention import attention
from ..passes import whole_sequence


@dataclass
class Recording:
    """The arguments and the exact output of one call of ``ops.attention.attention``."""

    inputs: tuple[Tensor, ...]  # queries, keys, values: [tokens, heads, width]; then an indexer's
    options: dict[str, Any]  # the keyword arguments, such as the scale and the window
    output: Tensor


class _Recorder(fx.Interpreter):
    """Interprets a step graph so that gradients reach the sites' outputs, but no weight."""

    def __init__(self, gm: fx.GraphModule) -> None:
        super().__init__(gm)
        self.recordings: list[Recording] = []

    def get_attr(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        return super().get_attr(target, args, kwargs).detach()

    def call_function(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is experts.EXPERT_LINEAR:
            return experts.grouped_linear(*args)  # a differentiable form of that operator
        if target is not attention:
            return super().call_function(target, args, kwargs)
        # Recomputed for the gradient, so that only one layer's scores exist at a time.
        output, normalizer = checkpoint(attention, *args, use_reentrant=False, **kwargs)
        if torch.is_grad_enabled() and not output.requires_grad:
            output = output.detach().requires_grad_()
        inputs = tuple(x.detach() for x in args)
        self.recordings.append(Recording(inputs, dict(kwargs), output))
        return output, normalizer


def record(program: Program, tokens: Tensor, pick: Tensor) -> tuple[Tensor, list[Recording]]:
    """Run ``tokens`` [T]. Return the logits at positions ``pick``, and each site's recording."""
    recorder = _Recorder(program.step)
    logits, _ = recorder.run(*whole_sequence(program.step, tokens, pick))
    return logits, recorder.recordings
