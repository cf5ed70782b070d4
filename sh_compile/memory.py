"""Handing memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Return freed heap memory to the system.

    glibc keeps what loading has freed, which for a small model is a fifth of the process.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
