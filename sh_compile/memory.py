"""Handing memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Return freed heap memory to the system.

    glibc keeps what is freed below a block that is still in use. After loading, that is a fifth of
    a small model's process. In a server it grows from one request to the next, as small blocks that
    last come to lie between those of a prefill.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
