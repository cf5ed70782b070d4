"""Arithmetic on the index of one element, whose coordinates may be formulas such as ``query``.

A *time dimension* is one whose size grows with the number of tokens. All others are *fixed*.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from sh_compile.ops.formula import Formula
from ..ir.nodes import UNIT, Size, sizes
from .algebra import call

Index = tuple[Formula, ...]  # a coordinate for each dimension


def broadcast(index: Index, node: Node) -> Index:
    """Return the index into an operand that was broadcast to the shape of ``index``."""
    shape = sizes(node)
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if size == UNIT else i for i, size in zip(trailing, shape, strict=True))


def ravel(index: Sequence[Formula], shape: Sequence[int]) -> Formula:
    """Return an element's place in the flattened tensor, as ``numpy.ravel_multi_index`` does."""
    flat: Formula = 0
    for i, size in zip(index, shape, strict=True):
        flat = call("add", call("mul", flat, size), i) if size > 1 else flat
    return flat


def unravel(flat: Formula, shape: Sequence[int]) -> list[Formula]:
    """Return the index of the element at a place in the flattened tensor."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return [
        call("remainder", call("floor_divide", flat, stride), size) if size > 1 else 0
        for stride, size in zip(strides, shape, strict=True)
    ]


def clamped(coordinate: Formula, size: int) -> Formula:
    """Keep a coordinate inside a dimension, for a read whose result only counts where it was."""
    return call("minimum", call("maximum", coordinate, 0), size - 1)


def before_reshape(index: Index, shape: list[Size], old_shape: list[Size]) -> Index | None:
    """Return the index that an element had before a reshape from ``old_shape`` to ``shape``.

    Return None unless the time dimensions stay whole, and only the fixed ones between them regroup.
    """
    stretches = _stretches(shape, index)
    old_stretches = _stretches(old_shape, [0] * len(old_shape))
    if [x.outline for x in stretches] != [x.outline for x in old_stretches]:
        return None
    old_index = []
    for new, old in zip(stretches, old_stretches, strict=True):
        old_index += unravel(ravel(new.coordinates, new.shape), old.shape)
        if new.time_size is not None:
            old_index.append(new.time_index)
    return tuple(old_index)


class _Stretch(NamedTuple):
    """Some adjacent fixed dimensions, and the time dimension that follows them if one does."""

    shape: list[int]
    coordinates: list[Formula]
    time_size: Size | None = None
    time_index: Formula = 0

    @property
    def outline(self) -> tuple[int, Size | None]:
        """What a reshape must leave as it is."""
        return math.prod(self.shape), self.time_size


def _stretches(shape: list[Size], index: Sequence[Formula]) -> list[_Stretch]:
    """Split a shape and its index after each time dimension."""
    stretches = []
    fixed_shape: list[int] = []
    fixed_index: list[Formula] = []
    for size, coordinate in zip(shape, index, strict=True):
        if size.per_token:
            stretches.append(_Stretch(fixed_shape, fixed_index, size, coordinate))
            fixed_shape = []
            fixed_index = []
        else:
            fixed_shape.append(size.fixed)
            fixed_index.append(coordinate)
    return [*stretches, _Stretch(fixed_shape, fixed_index)]
