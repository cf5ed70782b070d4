"""Loads the libraries that ONNX Runtime's CUDA provider needs, or names those that are missing.

onnxruntime-gpu lists the CUDA provider as available even when its libraries are missing. It also
does not find the copies that pip has installed, unless ``preload_dlls`` has loaded them first.
"""

import contextlib
import ctypes
import io
import sys

import onnxruntime as ort

DRIVER = "libcuda.so.1"


def load_cuda_libraries() -> None:
    """Preload CUDA's libraries. On Linux, raise a ``ValueError`` that names the missing ones."""
    version = getattr(ort, "cuda_version", "")
    if not version:  # this build of ONNX Runtime names no CUDA version, so no libraries either
        return
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its failures, and goes on
        ort.preload_dlls()
    if sys.platform != "linux":  # the file names below are Linux's
        return
    cuda_major = version.partition(".")[0]
    # These are among the libraries that `preload_dlls` tries (`_get_nvidia_dll_paths` in the
    # onnxruntime package). cuRAND and cuDNN have version numbers of their own.
    toolkit = [f"lib{name}.so.{cuda_major}" for name in ("cublasLt", "cublas", "cudart")]
    missing = [name for name in (*toolkit, "libcurand.so.10", "libcudnn.so.9") if not _loads(name)]
    problems = []
    if missing:
        problems.append(
            f"{', '.join(missing)} cannot be loaded (they are CUDA {cuda_major}'s, and "
            'pip install "onnxruntime-gpu[cuda,cudnn]" brings them)'
        )
    if not _loads(DRIVER):
        problems.append(f"{DRIVER} cannot be loaded (it comes with NVIDIA's driver)")
    if problems:
        raise ValueError(f"ONNX Runtime's CUDA provider cannot start: {', and '.join(problems)}")


def _loads(library: str) -> bool:
    """Return whether the dynamic loader can open the library by this bare name.

    A preloaded library is found by its name, even if its folder is not on the search path.
    """
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
