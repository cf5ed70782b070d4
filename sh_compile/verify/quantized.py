"""Check the graph with quantized weights against the original model, on one long sequence.

Quantization always moves the logits, by a loss that the user has asked for. This check refuses a
model whose logits it wrecks, and names the module whose weights do the harm. The *error* is the
standard deviation of the change in the likeliest tokens' logits, over the *spread*, which is the
standard deviation of all the original's logits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import UnsupportedModelError
from ..frontend.decoder import Decoder
from ..ops import quantized_weights
from ..ops.quantized_weights import INT8_MAX
from ..passes import Recipe, facts, module_path, pipeline, whole_sequence
from .far import affordable_length
from .rewriting import VERIFIED_LENGTH, first_logits

# The largest error that passes, by the number of bits. Unrelated logits give about 1.4.
TOLERANCES = {8: 0.25, 4: 0.9}
LIKELY = 256  # at each position, the logits of so many likeliest ids are compared
MATMULS = (quantized_weights.QUANTIZED_LINEAR, quantized_weights.QUANTIZED_EXPERT_LINEAR)


class QuantizationCheck:
    """Compares quantized graphs with the original. ``step`` has their weights in floats."""

    def __init__(self, step: fx.GraphModule, original: Decoder) -> None:
        self._step = step
        length = min(affordable_length(step, original), facts(step).longest)
        seeded = torch.Generator().manual_seed(1)
        self._tokens = torch.randint(facts(step).vocab_size, (length,), generator=seeded)
        self._expected = first_logits(original, self._tokens[None])

    def error_of(self, quantized: fx.GraphModule) -> float:
        inputs = whole_sequence(quantized, self._tokens, torch.arange(len(self._tokens)))
        with _QuantizedInputs():
            logits = quantized(*inputs)[0]
        return _error(logits[-len(self._expected) :], self._expected)

    def verify(self, quantized: fx.GraphModule, recipe: Recipe, error: float) -> None:
        """Refuse the model if ``error``, which is that of ``quantized``, is too large."""
        bits = recipe.bits or 8  # the kernels quantize their inputs in any case
        if error <= TOLERANCES[bits]:
            return

        def error_with(modules: Sequence[str]) -> float:
            return self.error_of(pipeline.quantize(self._step, replace(recipe, modules=modules)))

        targets = (*MATMULS, quantized_weights.QUANTIZED_EMBEDDING)
        paths = dict.fromkeys(module_path(n) for n in quantized.graph.nodes if n.target in targets)
        worst, alone = _worst(list(paths), error_with)
        advice = "Give weight_bits=8, or leave it out" if bits == 4 else "Leave weight_bits out"
        if recipe.keeps_integers:
            advice = "Load the model with its weights dequantized, and leave weight_bits out"
        raise UnsupportedModelError(
            worst,
            f"weight_bits={bits}",
            f"quantized weights move the logits by {error:.2g} of their spread (allowed: "
            f"{TOLERANCES[bits]}), and this module's alone by {alone:.2g}. {advice}",
        )


def _worst(paths: Sequence[str], error_with: Callable[[Sequence[str]], float]) -> tuple[str, float]:
    """Return a module that does much harm, and its error. Halving keeps the worse half."""
    while len(paths) > 1:
        middle = len(paths) // 2
        paths = max(paths[:middle], paths[middle:], key=error_with)
    return paths[0], error_with(paths)


def _error(actual: Tensor, expected: Tensor) -> float:
    """Return the median relative error of a token's logits, in the worst stretch of the sequence.

    A median ignores the few tokens that go to another expert, and stretches show what begins late.
    """
    allowed = (expected > torch.finfo(expected.dtype).min).all(0)  # a model may bar some tokens
    ranked, order = expected[:, allowed].float().sort(descending=True)
    likely = actual[:, allowed].float().gather(1, order[:, :LIKELY]) - ranked[:, :LIKELY]
    # A sixth of a normal distribution lies more than one standard deviation above its median. Ranks
    # are used because unused ids may have logits that are far off.
    words = ranked.shape[1]
    spread = (ranked[:, words // 6] - ranked[:, words // 2]).clamp_min(torch.finfo().tiny)
    errors = (likely.std(-1, correction=0) / spread).nan_to_num(math.inf)
    stretches = errors.tensor_split(max(1, len(errors) // VERIFIED_LENGTH))
    return max(float(stretch.median()) for stretch in stretches)


class _QuantizedInputs(TorchDispatchMode):
    """Quantizes each matmul's input to 8 bits too, as the CPU's kernel and ONNX Runtime do."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in MATMULS:
            x, *others = args
            width = x.shape[-1]
            padded = nn.functional.pad(x.float(), (0, -width % quantized_weights.BLOCK))
            blocks = padded.unflatten(-1, (-1, quantized_weights.BLOCK))
            scales = (blocks.abs().amax(-1, keepdim=True) / INT8_MAX).clamp_min(torch.finfo().tiny)
            levels = (blocks / scales).round()
            args = (levels * scales).flatten(-2)[..., :width].to(x.dtype), *others
        return op(*args, **(kwargs or {}))
