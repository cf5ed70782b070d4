"""Makes ``torch.cuda`` describe one H100, and fills the gaps of torch's CPU build."""

import contextlib
import time
from types import SimpleNamespace

import safetensors.torch
import torch
import torch._dynamo  # it must list torch.cuda's functions before they are replaced

from . import events, graphs, native

H100 = SimpleNamespace(
    name="stand-in",
    major=9,
    minor=0,
    gcnArchName="",
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


class Stream:
    """All work is done when its call returns, so streams have nothing to order."""

    cuda_stream = 0

    def __init__(self, device=None, **_):
        self.device = torch.device("cuda:0")

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def synchronize(self):
        graphs.wait("stream")


class Event:
    """The device is taken to be far behind: an event has happened only once the CPU has waited."""

    def __init__(self, **_):
        self.time = None
        self.waits_before = -1

    def record(self, stream=None):
        self.time = time.perf_counter()
        self.waits_before = events.waits_so_far

    def query(self):
        return events.waits_so_far > self.waits_before

    def synchronize(self):
        graphs.wait("event")

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


def _returning(value):
    """Each is a new function, since Dynamo tells torch's functions apart by identity."""
    return lambda *_, **__: value


def install():
    replacements = {
        "is_available": _returning(True),
        "is_bf16_supported": _returning(True),
        "device_count": _returning(1),
        "current_device": _returning(0),
        "_exchange_device": _returning(0),
        "_maybe_exchange_device": _returning(0),
        "get_device_properties": _returning(H100),
        "get_device_capability": _returning((H100.major, H100.minor)),
        "mem_get_info": _returning((H100.total_memory, H100.total_memory)),
        "memory_reserved": lambda *_: native.library().bytes_in_pools(),
        "get_rng_state": lambda *_: torch.get_rng_state(),  # the CPU's generator serves both
        "Event": Event,
        "Stream": Stream,
        "current_stream": _returning(Stream()),
        "stream": lambda _: contextlib.nullcontext(),
        "synchronize": graphs.synchronize,
        "set_sync_debug_mode": events.set_sync_debug_mode,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": graphs.graph_pool_handle,
        "is_current_stream_capturing": graphs.is_current_stream_capturing,
    }
    idle = "_lazy_init init set_device set_rng_state manual_seed manual_seed_all empty_cache"
    replacements |= {name: _returning(None) for name in idle.split()}
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)

    torch._C._cuda_endAllocateToPool = _returning(None)
    torch.Tensor.pin_memory = lambda tensor: tensor.clone()
    _allow_cloning_storage()
    _allow_integer_histograms()
    _load_safetensors_through_the_cpu()


def skip_inductor():
    """Run CUDA blocks as Dynamo traced them, since Inductor's code for them needs Triton."""
    lookup = torch._dynamo.lookup_backend

    def inductor(gm, examples, **options):
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in examples):
            return gm.forward
        return lookup("inductor")(gm, examples, **options)

    torch._dynamo.lookup_backend = lambda name: inductor if name == "inductor" else lookup(name)


def _allow_cloning_storage():
    """``deepcopy`` needs it, and a CPU build refuses ``UntypedStorage(device="cuda")``."""
    clone_on_cpu = torch.UntypedStorage.clone

    def clone(storage):
        if storage.device.type != "cuda":
            return clone_on_cpu(storage)
        as_bytes = torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)
        return as_bytes.clone().untyped_storage()

    torch.UntypedStorage.clone = clone


def _allow_integer_histograms():
    """Only CUDA's ``histc`` takes integers, and transformers' experts rely on that."""
    histc = torch.histc
    torch.histc = lambda x, *args, **kwargs: histc(x.float(), *args, **kwargs).to(x.dtype)


def _load_safetensors_through_the_cpu():
    """safetensors' own way to a GPU asks for pinned memory, which a CPU build does not have."""
    load_file = safetensors.torch.load_file

    def load(path, device="cpu", **options):
        return {name: x.to(device) for name, x in load_file(path, **options).items()}

    safetensors.torch.load_file = load
