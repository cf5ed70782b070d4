"""Whether two sets of logits differ by more than rounding explains."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# Of the logit scale. The 16-bit types round every intermediate result, and differently in a step
# than in a whole sequence. Many float64 models compute their norms and RoPE in float32.
TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
NOISES = 4  # so many times a model's own rounding noise is allowed too,
MOST_TOLERANCES = 200  # up to this
MASKED_FROM = 1000  # a logit that lies so many times further below zero than the median is a mask


def arithmetic(dtype: torch.dtype, device: torch.device | str) -> torch.dtype:
    """Return the type whose rounding to expect. With TF32 turned on, that is float16."""
    tf32 = (
        torch.device(device).type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    return torch.float16 if dtype == torch.float32 and tf32 else dtype


def logit_error(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """Return the distance of two [tokens, vocabulary] tensors, as a share of the logit scale."""
    actual = actual.double().cpu()
    expected = expected.double().cpu()
    barred = expected.isinf() | (expected <= torch.finfo(dtype).min)  # tokens never to be chosen
    if not torch.equal(actual[barred], expected[barred]):
        return float("inf")
    actual = actual.masked_fill(barred, 0)
    expected = expected.masked_fill(barred, 0)
    if not (actual - expected).isfinite().all():
        return float("inf")
    # A model may also bar tokens with a finite number, such as -1e9. That must not set the scale.
    sizes = expected.abs()
    is_masked = expected < -MASKED_FROM * sizes[sizes > 0].median().nan_to_num(1.0)
    scale = float(sizes.masked_fill(is_masked, 0).max()) or 1.0
    errors = ((actual - expected).abs() / sizes.clamp_min(scale)).amax(-1)
    # In 16 bits, rounding can send a token to another expert, so the median token counts.
    return float(errors.max() if dtype.itemsize > 2 else errors.median())


def verify_numerics(
    actual: Tensor, expected: Tensor, dtype: torch.dtype, again: Callable[[], Tensor] | None = None
) -> str | None:
    """Return how the logits differ, if it is by more than rounding explains.

    ``again`` computes ``expected`` anew. Some models magnify rounding, and that shows by how much.
    """
    error = logit_error(actual, expected, dtype)
    allowed = TOLERANCES[dtype]
    if again is not None and allowed < error <= MOST_TOLERANCES * allowed:
        with OtherRounding(dtype):
            rounded = again()
        allowed = max(allowed, NOISES * logit_error(rounded, expected, dtype))
    if error <= allowed:
        return None
    scale = f"{error:.2g} of their scale (allowed: {allowed:.2g})"
    return f"logits differ from the original's by {scale}"


class OtherRounding(TorchDispatchMode):
    """Moves matmul results and attention scores by up to a last bit, as another kernel might."""

    MATMULS = "mm", "addmm", "bmm", "baddbmm"

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.bit = torch.finfo(dtype).eps
        self.seeded = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if name.endswith("softmax"):
            args = self._moved(args[0]), *args[1:]
        result = op(*args, **(kwargs or {}))
        return self._moved(result) if name in self.MATMULS else result

    def _moved(self, x: Tensor) -> Tensor:
        shift = (2 * torch.rand(x.shape, generator=self.seeded) - 1) * self.bit
        moved = x + x * shift.to(x)
        return torch.where(moved.isfinite(), moved, x)
