"""Loads the libraries that ONNX Runtime's CUDA provider needs, or names those that are missing.

onnxruntime-gpu lists that provider even when it cannot load. And it does not find the libraries
that pip has installed for it, unless they have been loaded before.
"""

import contextlib
import ctypes
import io
import sys

import onnxruntime as ort

DRIVER = "libcuda.so.1"


def load_cuda_libraries() -> None:
    """Raise a ``ValueError`` that names each library that cannot be loaded."""
    version = getattr(ort, "cuda_version", "")
    if not version:
        return
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its failures, and goes on
        ort.preload_dlls()
    if sys.platform != "linux":
        return
    major = version.partition(".")[0]
    toolkit = [f"lib{name}.so.{major}" for name in ("cublasLt", "cublas", "cudart")]
    missing = [name for name in (*toolkit, "libcurand.so.10", "libcudnn.so.9") if not _loads(name)]
    problems = []
    if missing:
        problems.append(
            f"{', '.join(missing)} cannot be loaded (they are CUDA {major}'s, and "
            'pip install "onnxruntime-gpu[cuda,cudnn]" brings them)'
        )
    if not _loads(DRIVER):
        problems.append(f"{DRIVER} cannot be loaded (it comes with NVIDIA's driver)")
    if problems:
        raise ValueError(f"ONNX Runtime's CUDA provider cannot start: {', and '.join(problems)}")


def _loads(library: str) -> bool:
    """A library that the process holds already is found by its name, wherever it lies."""
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
