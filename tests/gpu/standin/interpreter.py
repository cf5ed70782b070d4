"""Runs Triton kernels on the stand-in, in Triton's interpreter: ours, and those of Inductor.

The interpreter computes in numpy. In bfloat16 it can cast and multiply matrices, and no more.
"""

import threading
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from torch._dynamo.device_interface import CudaInterface
from torch.utils._pytree import tree_leaves, tree_map
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from ...kernels.interpreter import mend
from . import graphs

_INTERPRETING = threading.RLock()  # the interpreter patches triton.language while it runs


def install():
    driver = SimpleNamespace(
        is_active=lambda: True,
        get_current_device=lambda: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    mend()
    _launch_on_device_memory()
    _give_inductor_a_device()
    _launch_inductors_kernels()
    _supply_libdevice()


def _cpu_alias(value):
    """A CPU tensor in the same memory, which it does not keep alive."""
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    cpu = torch.device("cpu")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    empty = torch.empty(0, dtype=value.dtype, device=cpu)
    return empty.set_(alias, value.storage_offset(), value.shape, value.stride())


def _launch_on_device_memory():
    """Left alone, the interpreter would copy each argument to the CPU and back."""
    interpret = interpreter.GridExecutor.__call__

    def call(executor, *args, **kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if not any(x.is_cuda for x in tensors):
            return interpret(executor, *args, **kwargs)
        if not all(x.is_cuda or x.dim() == 0 for x in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        aliases, named_aliases = tree_map(_cpu_alias, (args, kwargs))

        def launch():
            with _INTERPRETING, np.errstate(all="ignore"), torch.device("cpu"):
                interpret(executor, *aliases, **named_aliases)

        addresses = [x.data_ptr() for x in tensors if x.is_cuda and x.numel()]
        graphs.launch_kernel(executor.fn.__name__, launch, addresses)

    interpreter.GridExecutor.__call__ = call


def _give_inductor_a_device():
    def empty_strided(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    torch._C._dynamo.guards._empty_strided_cuda = empty_strided
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    shared = "current_device set_device device_count synchronize get_device_properties"
    for name in [*shared.split(), "is_bf16_supported"]:
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    for name in ("get_raw_stream", "exchange_device", "maybe_exchange_device"):
        setattr(CudaInterface, name, staticmethod(lambda device: 0))


def _launch_inductors_kernels():
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    # Each of these would time kernels, or load them into a driver.
    config.shape_padding = False
    config.use_static_cuda_launcher = False
    config.triton.autotune_pointwise = False
    config.dynamic_scale_rblock = False
    config.fx_graph_cache = False
    config.compile_threads = 1
    torch._functorch.config.enable_autograd_cache = False
    triton_helpers.set_driver_to_gpu = lambda: None

    def run(tuner, *args, stream, **_):
        chosen = tuner.configs[0]
        arguments, grid = tuner._interpret_args_grid(args, chosen)
        tuner.fn[grid](*arguments, **chosen.kwargs)

    CachingAutotuner.run = run
    CachingAutotuner._make_launchers = lambda tuner: None
    # The interpreter would reduce by Inductor's own function one element at a time.
    triton_helpers.max2 = lambda x, dim: tl.max(x, dim)


def _supply_libdevice():
    """The interpreter has none of CUDA's mathematical library."""
    from torch._inductor.runtime.triton_helpers import libdevice

    same_name = "ceil cos exp exp2 expm1 floor fmod log log1p log2 sin sqrt tanh trunc"
    functions = {name: getattr(np, name) for name in same_name.split()}
    functions |= {"rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power, "nearbyint": np.rint}
    functions["erf"] = lambda x: torch.from_numpy(x).erf().numpy()
    for name, function in functions.items():
        setattr(libdevice, name, _by_numpy(function))
    for name in ("isinf", "isnan", "signbit"):
        setattr(libdevice, name, _by_numpy(getattr(np, name), result_type=tl.int1))


def _by_numpy(function, result_type=None):
    def call(*operands):
        first = next(x for x in operands if isinstance(x, tl.tensor))
        data = function(*(x.handle.data if isinstance(x, tl.tensor) else x for x in operands))
        if result_type is None:
            data = data.astype(first.handle.data.dtype)
        element = result_type or first.dtype
        is_block = first.type.is_block() or data.size > 1
        kind = tl.block_type(element, list(data.shape)) if is_block else element
        return tl.tensor(interpreter.TensorHandle(data, element), kind)

    return call
