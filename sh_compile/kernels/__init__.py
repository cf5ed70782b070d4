"""Native lowerings for the CPU: C++ sources, and the operators that they implement."""

from .build import build, source_digest
from .check import check_kernels
from .eviction import evict_by_kernel
from .lowerings import (
    EXPERTS_BY_KERNEL,
    encode_by_kernel,
    linear_by_kernel,
    linear_streamed,
    rotate_by_kernel,
)
from .operators import NATIVE_ATTENTION
