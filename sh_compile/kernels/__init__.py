"""Our own kernels, and the operators that they implement: C++ for the CPU, Triton in ``gpu``."""

from .build import build, source_digest
from .check import check_kernels
from .eviction import evict_by_kernel
from .gpu import (
    TRITON_ATTENTION,
    TRITON_EXPERT_LINEAR,
    TRITON_FLOAT_EXPERTS,
    TRITON_LINEAR,
    can_translate,
)
from .lowerings import (
    EXPERTS_BY_KERNEL,
    encode_by_kernel,
    linear_by_kernel,
    linear_streamed,
    rotate_by_kernel,
)
from .operators import NATIVE_ATTENTION
