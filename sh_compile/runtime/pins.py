"""Pins: the number of a sequence's first tokens that are never evicted."""

from collections.abc import Sequence
from typing import TypeAlias

from ..errors import check_count
from .device import Array

Pin: TypeAlias = int | Sequence[int] | Array  # as users give it: for all rows, or for each


def pin_per_row(pin: Pin, rows: int) -> list[int]:
    """Check a user's ``pin`` argument, and return it as one number for each row."""
    given = pin.tolist() if hasattr(pin, "tolist") else pin
    pins: list = list(given) if isinstance(given, list | tuple) else [given] * rows
    if len(pins) != rows:
        raise ValueError(f"pin must be one number, or one for each of {rows} rows, not {len(pins)}")
    for count in pins:
        check_count("pin", count, least=0)
    return pins
