"""Native lowerings for the CPU: C++ sources, and the operators that they implement."""

from .build import build, source_digest
from .eviction import evict_by_kernel
from .operators import EXPERTS_BY_KERNEL, NATIVE_ATTENTION, NATIVE_GAPS, NATIVE_LINEAR, linear_by_kernel
