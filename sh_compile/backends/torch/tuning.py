"""Choose how to multiply by the weights, by timing it on the machine at hand."""

import contextlib
import hashlib
import itertools
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...files import parse_json, write_json
from ...kernels import linear_streamed
from ...ops.matmul import MatmulVariant, linear_by_onednn, linear_in_slabs
from .device import machine
from .inductor import cache_folder

MANY_ROWS = 128  # from here on arithmetic and not memory sets the pace, and more change little
SAMPLE_BYTES = 2**27  # more than a processor's caches hold, as a model's weights are
# A close race goes to the earlier arrangement, so that processes agree and share compiled code.
MARGIN_FOR_FEW, MARGIN_FOR_MANY = 1.15, 1.05  # the pace of memory varies more
PLAIN = MatmulVariant(nn.functional.linear)
NAMES: dict[Callable[..., Tensor], str] = {
    linear_by_onednn: "onednn",
    linear_in_slabs: "slabs",
    linear_streamed: "streamed",
}


def cached_variant(weights: Sequence[Tensor], rows: int) -> MatmulVariant | None:
    """The choice is kept beside Inductor's cache, since another would mean compiling again."""
    forms = [(type(w).__name__, w.dtype, w.device, w.shape, w.stride()) for w in weights]
    question = repr((forms, rows, torch.get_num_threads(), machine())).encode()
    path = cache_folder() / f"sh_compile-{hashlib.sha256(question).hexdigest()[:32]}.json"
    with contextlib.suppress(ValueError, KeyError):  # if there is none that can be used
        return named_variant(str(parse_json(path)))
    way = choose_variant(weights, rows)
    with contextlib.suppress(OSError):
        write_json(path, variant_name(way))
    return way


def variant_name(way: MatmulVariant | None) -> str:
    return " ".join([NAMES[way.function], *map(str, way.settings)]) if way else "plain"


def named_variant(text: str) -> MatmulVariant | None:
    name, *settings = text.split()
    functions = {name: function for function, name in NAMES.items()}
    return None if name == "plain" else MatmulVariant(functions[name], tuple(map(int, settings)))


def choose_variant(weights: Sequence[Tensor], rows: int) -> MatmulVariant | None:
    """The fastest for so many rows, or None if the graph is best left as it is."""
    totals = list(itertools.accumulate(weight.nbytes for weight in weights))
    if not weights or not weights[0].is_cpu or totals[-1] < SAMPLE_BYTES / 8:
        return None
    few = rows < MANY_ROWS
    enough, margin = (SAMPLE_BYTES, MARGIN_FOR_FEW) if few else (SAMPLE_BYTES / 8, MARGIN_FOR_MANY)
    sample = weights[: 1 + sum(total < enough for total in totals)]
    inputs = [weight.new_ones(rows, weight.shape[1]) for weight in sample]

    def seconds(way: MatmulVariant) -> float:
        start = time.perf_counter()
        for x, weight in zip(inputs, sample, strict=True):
            way.function(x, weight, None, *way.settings)
        return time.perf_counter() - start

    ways = [PLAIN]
    if few:
        slabs = dict.fromkeys([torch.get_num_threads(), 1])
        ways += [MatmulVariant(linear_in_slabs, (count,)) for count in slabs]
    if torch.backends.mkldnn.is_available() and all(map(_is_dense_float32, weights)):
        # A prompt also has few rows of logits, and there it may be far ahead. So it wins a tie.
        ways.insert(len(ways) if few else 0, MatmulVariant(linear_by_onednn))
    if few and all(_is_dense_float32(weight) and weight.is_contiguous() for weight in weights):
        ways.insert(1, MatmulVariant(linear_streamed))
    rounds = [list(map(seconds, ways)) for _ in range(5)]
    best = list(map(min, zip(*rounds, strict=True)))
    way = next(way for way, taken in zip(ways, best, strict=True) if taken <= margin * min(best))
    return None if way is PLAIN else way


def _is_dense_float32(weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter)
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    return plain and dense and weight.dtype == torch.float32
