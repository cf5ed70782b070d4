"""``torch.cuda``'s graphs on the stand-in. ``graph.h`` records and replays ATen's kernels."""

import contextlib
import itertools
import threading
import weakref

from . import events, native

_pools = itertools.count(1)
_capturing = {}  # each thread's graph


class CUDAGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        if _capturing:
            raise RuntimeError("torch allows one capture at a time in a process")
        self._pool = pool or graph_pool_handle()
        self._handle = native.library().begin_capture(self._pool[1])
        self._launches = []  # of kernels that are not ATen's, with the ATen calls before each
        self.is_broken = False
        weakref.finalize(self, native.library().destroy, self._handle).atexit = False
        _capturing[threading.get_ident()] = self

    def capture_end(self):
        del _capturing[threading.get_ident()]
        native.library().end_capture()
        if self.is_broken:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        events.note("capture")

    def pool(self):
        return self._pool

    def replay(self):
        library = native.library()
        events.note("replay")
        _raise_if(library.check_memory(self._handle))
        done = 0
        for calls_before, launch in self._launches:
            _raise_if(library.replay(self._handle, done, calls_before))
            launch()
            done = calls_before
        _raise_if(library.replay(self._handle, done, library.count_calls(self._handle)))


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()  # as torch's does
    cuda_graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    finally:
        cuda_graph.capture_end()


def graph_pool_handle():
    return 0, next(_pools)


def is_current_stream_capturing():
    return threading.get_ident() in _capturing


def synchronize(device=None):
    """Wait for the whole device, which breaks any thread's capture."""
    for captured in list(_capturing.values()):
        captured.is_broken = True
        raise_not_permitted()
    wait("device")


def wait(what):
    if is_current_stream_capturing():
        raise_not_permitted()
    if events.note("wait", what):
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")


def launch_kernel(name, launch, addresses):
    """Run a kernel that is not ATen's, and add it to the graph that this thread is capturing."""
    captured = _capturing.get(threading.get_ident())
    if captured is None:
        events.note("launch", name)
    else:
        for address in addresses:
            native.library().touch(address)
        captured._launches.append((native.library().count_calls(captured._handle), launch))
    launch()


def raise_not_permitted():
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _raise_if(message):
    if message:
        raise RuntimeError(message.decode())
