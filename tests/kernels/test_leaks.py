"""No native kernel keeps memory from call to call. A server calls each one millions of times."""

import ctypes
import gc
import platform

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from sh_compile.backends.torch.kernels import load_kernels
from . import cases

CALLS = 500
SMALLEST_BLOCK = 32  # bytes; glibc hands out no less


class MallocInfo(ctypes.Structure):
    _fields_ = [
        ("others", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    ]


def bytes_in_use():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    return mallinfo().in_use


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "sh_compile":
            self.calls[operator] = args
        return operator(*args, **kwargs or {})


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's allocator")
@pytest.mark.parametrize("check", cases.CHECKS)
def test_repeated_calls_keep_no_memory(check):
    load_kernels()
    with Recording() as recording:
        check(0)
    assert recording.calls
    for operator, args in recording.calls.items():
        growths = []
        for _ in range(2):  # the first round may fill caches
            before = bytes_in_use()
            for _ in range(CALLS):
                operator(*args)
            growths.append(bytes_in_use() - before)
        assert min(growths) < CALLS * SMALLEST_BLOCK / 2, operator
