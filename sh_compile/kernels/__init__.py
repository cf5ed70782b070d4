"""Our own kernels, and the operators that they implement: C++ for the CPU, Triton in ``gpu``."""

from . import former
from .build import build, source_digest
from .check import check_kernels
from .eviction import evict_by_kernel
from .formulas import kernels_compute
from .gpu import TRITON_EXPERT_LINEAR, TRITON_FLOAT_EXPERTS, TRITON_LINEAR
from .lowerings import (
    EXPERTS_BY_KERNEL,
    encode_by_kernel,
    linear_by_kernel,
    linear_by_rows,
    linear_streamed,
    rotate_by_kernel,
)
from .operators import FUSED_ATTENTION, NATIVE_STORE
