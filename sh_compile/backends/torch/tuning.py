"""Chooses a matmul variant for a model's weights, by timing each on the CPU at hand."""

import contextlib
import hashlib
import itertools
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...files import parse_json, write_json
from ...kernels import linear_by_rows, linear_streamed
from ...ops.matmul import MatmulVariant, linear_by_onednn, linear_in_slabs
from .device import machine
from .inductor import cache_folder

MANY_ROWS = 128  # from here on arithmetic and not memory sets the pace, so more rows change little
DRAFT_ROWS = 4  # a step that verifies a draft has about so many, and runs the code for prompts
SAMPLE_BYTES = 2**27  # more than a processor's caches hold, as a model's weights are
# A close race goes to the earlier variant, so that processes agree and share compiled code.
MARGIN_FOR_FEW = 1.15  # the pace of memory varies more than that of arithmetic
MARGIN_FOR_MANY = 1.05
PLAIN = MatmulVariant(nn.functional.linear)
NAMES: dict[Callable[..., Tensor], str] = {
    linear_by_onednn: "onednn",
    linear_in_slabs: "slabs",
    linear_streamed: "streamed",
    linear_by_rows: "by_rows",
}


def cached_variant(weights: Sequence[Tensor], rows: int) -> MatmulVariant | None:
    """Return the variant that was chosen earlier for these shapes, or choose one now.

    The choice is kept beside Inductor's cache, since a different one would mean compiling again.
    """
    forms = [(type(w).__name__, w.dtype, w.device, w.shape, w.stride()) for w in weights]
    question = repr((forms, rows, torch.get_num_threads(), machine())).encode()
    path = cache_folder() / f"sh_compile-{hashlib.sha256(question).hexdigest()[:32]}.json"
    with contextlib.suppress(ValueError, KeyError):  # if there is none that can be used
        return named_variant(str(parse_json(path)))
    variant = choose_variant(weights, rows)
    if rows >= MANY_ROWS and choose_variant(weights, DRAFT_ROWS) == MatmulVariant(linear_streamed):
        variant = MatmulVariant(linear_by_rows, (int(variant == MatmulVariant(linear_by_onednn)),))
    with contextlib.suppress(OSError):
        write_json(path, variant_name(variant))
    return variant


def variant_name(variant: MatmulVariant | None) -> str:
    return " ".join([NAMES[variant.function], *map(str, variant.settings)]) if variant else "plain"


def named_variant(text: str) -> MatmulVariant | None:
    name, *settings = text.split()
    functions = {name: function for function, name in NAMES.items()}
    return None if name == "plain" else MatmulVariant(functions[name], tuple(map(int, settings)))


def choose_variant(weights: Sequence[Tensor], rows: int) -> MatmulVariant | None:
    """Return the fastest variant for so many rows, or None if plain ``linear`` is best."""
    totals = list(itertools.accumulate(weight.nbytes for weight in weights))
    if not weights or not weights[0].is_cpu or totals[-1] < SAMPLE_BYTES / 8:
        return None
    few = rows < MANY_ROWS
    enough = SAMPLE_BYTES if few else SAMPLE_BYTES / 8
    margin = MARGIN_FOR_FEW if few else MARGIN_FOR_MANY
    sample = weights[: 1 + sum(total < enough for total in totals)]
    inputs = [weight.new_ones(rows, weight.shape[1]) for weight in sample]

    def seconds(variant: MatmulVariant) -> float:
        start = time.perf_counter()
        for x, weight in zip(inputs, sample, strict=True):
            variant.function(x, weight, None, *variant.settings)
        return time.perf_counter() - start

    variants = [PLAIN]
    if few:
        slabs = dict.fromkeys([torch.get_num_threads(), 1])
        variants += [MatmulVariant(linear_in_slabs, (count,)) for count in slabs]
    if torch.backends.mkldnn.is_available() and all(map(_is_dense_float32, weights)):
        # For many rows oneDNN goes first, to win a tie: a prompt also has a few rows of logits,
        # for which oneDNN may be far ahead.
        variants.insert(len(variants) if few else 0, MatmulVariant(linear_by_onednn))
    if few and all(_is_dense_float32(weight) and weight.is_contiguous() for weight in weights):
        variants.insert(1, MatmulVariant(linear_streamed))
    rounds = [list(map(seconds, variants)) for _ in range(5)]
    best = list(map(min, zip(*rounds, strict=True)))
    close = [
        variant
        for variant, taken in zip(variants, best, strict=True)
        if taken <= margin * min(best)
    ]
    return None if close[0] is PLAIN else close[0]


def _is_dense_float32(weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter)
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    return plain and dense and weight.dtype == torch.float32
