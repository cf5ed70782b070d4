"""A model's weights: their fingerprint, and whether they have changed."""

import functools
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ..runtime import Weights


def watch(tensors: Iterable[Tensor]) -> Callable[[], int]:
    """A count of the changes in place to some tensors, which does not keep them alive."""
    watched = [(weakref.ref(x), x._version) for x in tensors if not x.is_inference()]

    def changes() -> int:
        alive = ((reference(), then) for reference, then in watched)
        return sum(x._version - then for x, then in alive if x is not None)

    return changes


def watch_missed(model: nn.Module, copied: Iterable[Tensor]) -> Callable[[], int]:
    """Counts what a graph misses: changes to what it has copied, and parts that are replaced."""
    in_place = watch(copied)
    places = []
    for module in model.modules():
        held = {**module._parameters, **module._modules}
        places += [
            (weakref.ref(module), n, weakref.ref(x)) for n, x in held.items() if x is not None
        ]

    def changes() -> int:
        alive = ((m, name, x()) for module, name, x in places if (m := module()) is not None)
        now = (m._parameters.get(name, m._modules.get(name)) is not x for m, name, x in alive)
        return in_place() + sum(now)

    return changes


def identify(weights: Sequence[Tensor], buffers: Sequence[Tensor] = ()) -> Weights:
    changes = watch(weights)
    after_changes = functools.cache(lambda _: _fingerprint(weights, buffers))
    return Weights(lambda: after_changes(changes()), changes)


def _fingerprint(weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> str:
    """From every byte of the weights, whatever their names and order, and the buffers' values.

    Saved caches and export folders hold it, so it must stay the same from release to release.
    """
    # Buffers such as RoPE's are computed, and their last bits differ among machines.
    rounded = [x.to(torch.bfloat16) for x in buffers if x.is_floating_point()]
    sums = {_checksum(part) for x in (*weights, *rounded) for part in _plain_parts(x)}
    return f"{zlib.crc32(str(sorted(sums)).encode()):08x}"


def _plain_parts(x: Tensor) -> Iterator[Tensor]:
    """A quantised weight is a subclass that wraps several tensors."""
    if hasattr(x, "__tensor_flatten__"):
        for name in x.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(x, name))
    else:
        yield x


def _checksum(x: Tensor) -> int:
    return zlib.crc32(x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
