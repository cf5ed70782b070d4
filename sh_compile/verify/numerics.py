"""Whether two sets of logits differ by more than rounding explains.

The *error* is the largest difference, as a share of the *logit scale*, which is the largest
expected logit by magnitude. It passes if it is within the fixed tolerance of its dtype.

Some models magnify rounding, and a right rewrite of one exceeds that tolerance. The original is
then run again with its last bits disturbed. How far that moves its logits is the model's own
*noise*, and a few times that much passes too.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..frontend import patches

# The error that always passes. The 16-bit types round every intermediate result, and round
# differently for a few tokens than for a whole sequence. float64 is allowed as much as float32,
# because many models compute their norms and RoPE in float32 whatever their dtype.
TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
NOISES = 4  # an error of so many times the model's own noise passes too
MOST_TOLERANCES = 200  # but one of more than so many tolerances fails, whatever the noise
# A negative logit of more than so many times the median magnitude only bars its token.
MASKED_FROM = 1000


def arithmetic(dtype: torch.dtype, device: torch.device | str) -> torch.dtype:
    """Return the dtype whose rounding to expect from a model of ``dtype`` on this device.

    That is ``dtype`` itself, unless CUDA's matmuls use TF32, which has the 10 bits of float16.
    """
    is_cuda = torch.device(device).type == "cuda"
    uses_tf32 = is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float16 if dtype == torch.float32 and uses_tf32 else dtype


def logit_error(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """Return the error of ``actual`` [tokens, vocabulary], as a share of the logit scale.

    The error is infinite for a NaN, and if the two do not bar the same tokens.
    """
    actual = actual.double().cpu()
    expected = expected.double().cpu()
    if actual.shape != expected.shape:  # which must not broadcast
        raise IndexError(f"logits of shape {list(actual.shape)} in place of {list(expected.shape)}")
    lowest, highest = map(float, expected.aminmax())
    is_bounded = torch.finfo(dtype).min < lowest and highest < math.inf
    if is_bounded and not _may_mask(expected, lowest):  # as in most models, and far quicker
        by_token = (actual - expected).abs_().amax(-1) / (max(-lowest, highest) or 1.0)
    else:
        by_token = _errors_with_barred_tokens(actual, expected, dtype)
    if not by_token.isfinite().all():
        return math.inf
    # In 16 bits, rounding alone can send a token to another expert, so the median token counts.
    is_16_bit = dtype.itemsize <= 2
    return float(by_token.median() if is_16_bit else by_token.max())


def _may_mask(expected: Tensor, lowest: float) -> bool:
    """Return False only if no logit is below ``MASKED_FROM`` median magnitudes, without a sort."""
    is_large = expected.abs() >= -lowest / MASKED_FROM
    return 2 * int(is_large.count_nonzero()) <= expected.numel()


def _errors_with_barred_tokens(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the error at each position, for a model that may bar tokens from being chosen."""
    # It does so with -inf, or with its dtype's lowest number.
    barred = expected.isinf() | (expected <= torch.finfo(dtype).min)
    if not torch.equal(actual[barred], expected[barred]):
        return torch.tensor([math.inf])
    actual = actual.masked_fill(barred, 0)
    expected = expected.masked_fill(barred, 0)
    # A model may also bar tokens with a number such as -1e9. As the scale, that would let any error
    # pass. So such a logit is left out of the scale, and is compared to its own magnitude.
    magnitudes = expected.abs()
    typical = magnitudes[magnitudes > 0].median().nan_to_num(1.0)  # NaN if all logits are 0
    is_masked = expected < -MASKED_FROM * typical
    scale = float(magnitudes.masked_fill(is_masked, 0).max()) or 1.0
    return ((actual - expected).abs() / magnitudes.clamp_min(scale)).amax(-1)


def verify_numerics(
    actual: Tensor, expected: Tensor, dtype: torch.dtype, again: Callable[[], Tensor] | None = None
) -> str | None:
    """Return a sentence on how the logits differ, or None if rounding explains the difference.

    ``again`` runs the original once more, and returns what ``expected`` holds. It is called under
    ``other_rounding``, to measure the model's noise, and only if the fixed tolerance is exceeded.
    """
    error = logit_error(actual, expected, dtype)
    allowed = TOLERANCES[dtype]
    if again is not None and allowed < error <= MOST_TOLERANCES * allowed:
        with other_rounding(dtype):
            rounded = again()
        allowed = max(allowed, NOISES * logit_error(rounded, expected, dtype))
    if error <= allowed:
        return None
    scale = f"{error:.2g} of their scale (allowed: {allowed:.2g})"
    return f"logits differ from the original's by {scale}"


@contextlib.contextmanager
def other_rounding(dtype: torch.dtype) -> Iterator[None]:
    """Disturb each matmul's result and each softmax's input by up to its last bit.

    Another kernel, which sums in another order, would differ by about that much.
    """
    # Dynamo would give up for good on any function that it met under a dispatch mode.
    with patches.without_torch_compile(), _OtherRounding(dtype):
        yield


class _OtherRounding(TorchDispatchMode):
    supports_higher_order_operators = True  # such as flex_attention, which is left as it is
    MATMULS = "mm", "addmm", "bmm", "baddbmm"

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.bit = torch.finfo(dtype).eps
        self.seeded = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(op, "overloadpacket", op).__name__
        if name.endswith("softmax"):
            args = self._moved(args[0]), *args[1:]
        result = op(*args, **(kwargs or {}))
        return self._moved(result) if name in self.MATMULS else result

    def _moved(self, x: Tensor) -> Tensor:
        shift = (2 * torch.rand(x.shape, generator=self.seeded) - 1) * self.bit
        moved = x + x * shift.to(x)
        return torch.where(moved.isfinite(), moved, x)  # a mask's -inf would become NaN
