"""The forms in which a model can be exported. Checking one needs no ONNX package."""

from typing import NamedTuple


class Form(NamedTuple):
    """The user's choices of how the export computes. ``export_onnx`` explains them."""

    dtype: str | None = None
    per_channel: bool = False


def check_per_channel(weight_bits: int | None, dtype: str) -> None:
    """Raise unless an export with these settings can have matmuls per channel."""
    if weight_bits != 8:
        raise ValueError("per_channel (--per-channel) needs weight_bits=8 (--weight-bits 8)")
    if dtype != "float32":
        raise ValueError(f"per_channel (--per-channel) needs an export in float32, not in {dtype}")
