"""A stand-in for a GPU: a CPU build of torch gets a ``cuda:0`` that computes on the CPU.

    python -m tests.gpu.standin -m pytest tests/gpu/test_steps.py
    python -m tests.gpu.standin --triton -m pytest tests/gpu/test_steps.py
    python -m tests.gpu.standin script.py

Its tensors are plain ones, so export, Dynamo and every ``== "cuda"`` branch run. It keeps CUDA's
rules: devices do not mix, fresh memory is dirty, nothing waits or is copied during a capture, and
a graph replays on fixed addresses, which must not have been freed. A test counts what happens:

    def test_no_wait(counted):  # the fixture skips the test unless it is on the stand-in
        with counted() as seen:
            ...
        assert not seen.waits and len(seen.uploads) == 1  # `events.Counts` has the others

With ``--triton``, Inductor generates its real CUDA code, and Triton's interpreter runs that and
our kernels. Without it, Triton is hidden, and blocks run as Dynamo traced them, which is faster.

It does not model streams, races, CUDA's rounding, speed or backward, and its pinned memory is plain
memory. It changes torch for the whole process, and cannot be removed.
"""

import os
import sys

mode = None  # "aten" or "triton", once it is installed


def install(triton=False):
    """Call it before anything imports Dynamo, Triton or transformers."""
    global mode
    if "triton" in sys.modules:
        raise RuntimeError("the stand-in must be installed before Triton is imported")
    if triton:
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        sys.modules["triton"] = None  # which makes importing it fail

    import torch

    if torch.backends.cuda.is_built():
        raise RuntimeError("the stand-in needs a CPU build of torch, and this one has CUDA")

    from . import events, native, provider, torch_cuda

    native.library().start(events.listener)
    native.add_operators()
    torch_cuda.install()
    provider.install()
    if triton:
        from . import interpreter

        interpreter.install()
    else:
        torch_cuda.skip_inductor()
    mode = "triton" if triton else "aten"
