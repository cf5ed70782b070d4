"""Helpers for launching the Triton kernels: compiler options, tile sizes and aligned operands."""

from typing import overload

from torch import Tensor


def compiler_options(warps: int = 4, stages: int = 2) -> dict[str, int]:
    """Return the keywords of a launch that say how to compile the kernel."""
    # Triton's default for fused multiply-adds differs between its versions.
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, least: int, most: int) -> int:
    """Return the first power of two that is at least ``count``, but within the two bounds."""
    return min(max(1 << (count - 1).bit_length(), least), most)


@overload
def dense(x: Tensor) -> Tensor: ...
@overload
def dense(x: None) -> None: ...
def dense(x: Tensor | None) -> Tensor | None:
    """Return the tensor, copied unless it is contiguous and starts at a multiple of 16 bytes.

    For any other address Triton would compile another kernel than the one that was checked.
    """
    if x is None:
        return None
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x
