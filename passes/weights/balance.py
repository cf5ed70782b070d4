"""Balance a matmul's inputs against its weight's columns, before the weight is quantized.

    x @ W.T     =     (x * factors) @ (W / factors).T

All the numbers of a block share one scale, so the largest decides how finely the others are
rounded. A large input gets a small factor. It then no longer drowns its neighbours when the inputs
are quantized (SmoothQuant, arXiv 2211.10438), and its weights, whose errors it magnifies, grow and
are rounded more finely (AWQ, arXiv 2306.00978).

Only the ratios within a block matter. They are rounded to a few steps in each octave, so that the
last bits of a measurement change nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sh_compile.ops.quantized_weights import BLOCK, in_parts

# By bits: a factor is (the input's size) ** -power * (its column's size) ** 0.5. At 8 bits the
# inputs' rounding does as much harm as the weights', and at 4 bits far less.
POWERS = {8: 0.5, 4: 0.3}
# An input that was quiet on the made-up tokens may not be so in a real text. So each is taken to
# add to the result at least this share of the energy that its block's median input adds.
FLOOR = 0.5
STEPS_IN_AN_OCTAVE = 4
# No factor is above 1, so that no input can overflow float16.
MEDIAN_FACTOR = 2.0**-2
LEAST_FACTOR = 2.0**-10
IMPORTANCE_RANGE = 2.0**16  # either way from the median


class Balance(NamedTuple):
    factors: Tensor  # float32 [inputs], which bfloat16 and float16 hold exactly
    importance: Tensor  # float32 [inputs]: the mean square of each input, with its factor


def column_energy(matrix: Tensor) -> Tensor:
    """Return the sum of squares of each column of [..., outputs, inputs], in float64 on the CPU."""
    wide = torch.float32 if matrix.is_mps else torch.float64
    parts = (rows for one in matrix.reshape(-1, *matrix.shape[-2:]) for rows in in_parts(one))
    return torch.stack([rows.to(wide).square().sum(0) for rows in parts]).sum(0).cpu().double()


def balance(sizes: Tensor, columns: Tensor, bits: int) -> Balance:
    """Choose the factors from each input's root mean square, and its column's sum of squares."""
    columns = _relative(columns)
    energy = _relative(sizes.double().square() * columns) + FLOOR
    squares = energy / columns
    wanted = _relative(squares ** (-POWERS[bits] / 2) * columns**0.25)
    factors = _in_steps((MEDIAN_FACTOR * wanted).clamp(LEAST_FACTOR, 1))
    importance = _relative(squares * factors.square())
    return Balance(factors, _in_steps(importance.clamp(1 / IMPORTANCE_RANGE, IMPORTANCE_RANGE)))


def _relative(x: Tensor) -> Tensor:
    """Divide by the median of each block. A value that is zero or not finite counts as 1."""
    known = torch.where((x > 0) & x.isfinite(), x, torch.nan)
    blocks = nn.functional.pad(known, (0, -len(x) % BLOCK), value=torch.nan).view(-1, BLOCK)
    relative = blocks / blocks.nanmedian(1, keepdim=True).values
    return relative.flatten()[: len(x)].nan_to_num(1)


def _in_steps(x: Tensor) -> Tensor:
    steps = (x.log2() * STEPS_IN_AN_OCTAVE).round()
    return (steps / STEPS_IN_AN_OCTAVE).exp2().bfloat16().float()
