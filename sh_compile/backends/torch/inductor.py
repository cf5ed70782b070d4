"""Inductor's options, its cache folder, and the C++ compiler that it needs on a CPU."""

import functools
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from .device import TorchDevice


@functools.cache
def inductor_options() -> dict[str, Any]:
    """Return the changes to Inductor's configuration under which our blocks are compiled."""
    options = {
        "size_asserts": False,  # the guards have checked the sizes already
        "emulate_precision_casts": True,  # or a step would use other numbers than it stores
        # It can give a constant the size of a tensor that is made from it, and then finds a cycle.
        "joint_graph_constant_folding": False,
    }
    # Inductor builds a trial program for each of the processor's instruction sets, which takes as
    # long as our blocks do. GCC 12 supports all those of x86, so the trials can be skipped.
    compiler = cpp_compiler() if platform.machine() == "x86_64" else None
    if compiler is not None:
        version = subprocess.run([compiler, "-v"], capture_output=True, text=True).stderr
        gcc = re.search(r"gcc version (\d+)", version)
        if gcc is not None and int(gcc[1]) >= 12:
            options["cpp.vec_isa_ok"] = True
    return options


def cpp_compiler() -> str | None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return get_cpp_compiler()
    except (RuntimeError, OSError):
        return None


def cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def check_compiler(backend: str, device: TorchDevice) -> None:
    """Raise if this back end needs a C++ compiler, and there is none."""
    if backend == "inductor" and device.type == "cpu" and cpp_compiler() is None:
        raise RuntimeError(
            "torch.compile needs a C++ compiler, and none was found. Install g++ or clang++, or "
            'run the graph uncompiled with backend="eager" (--backend eager).'
        )
