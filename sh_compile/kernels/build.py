"""Compiles the kernels for the processor at hand, with the compiler that Inductor uses."""

import functools
import hashlib
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

SOURCES = Path(__file__).parent
TORCH = Path(torch.__file__).parent
FLAGS = ("-std=c++20", "-O3", "-ffp-contract=fast", "-fvisibility=hidden")
FOR_THIS_PROCESSOR = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


@functools.cache
def source_digest() -> str:
    """Hash the C++ sources, to tell whether a library was built from them."""
    sources = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]


def build(compiler: str, library: Path, flags: Sequence[str] = (FOR_THIS_PROCESSOR,)) -> None:
    """Compile the kernels into ``library``, or raise a RuntimeError with the first error."""
    result = subprocess.run(
        [
            compiler,
            *FLAGS,
            "-shared",
            "-fPIC",
            *flags,
            f"-I{TORCH / 'include'}",
            SOURCES / "operators.cpp",
            "-o",
            library,
            f"-L{TORCH / 'lib'}",
            "-ltorch_cpu",
        ],
        capture_output=True,
        text=True,
    )
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise RuntimeError(errors[0] if errors else result.stderr)
