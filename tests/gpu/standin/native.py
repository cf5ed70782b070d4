"""Builds and loads ``device.cpp``, and gives its kernel to each operator that CUDA has."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import torchgen

FOLDER = Path(__file__).parent
Listener = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_long)

_POINTER, _LONG, _TEXT = ctypes.c_void_p, ctypes.c_long, ctypes.c_char_p
SIGNATURES = {  # the result, and then the arguments
    "start": (None, Listener),
    "add_operator": (None, _TEXT, ctypes.c_bool),
    "bytes_in_pools": (_LONG,),
    "set_counting": (None, ctypes.c_bool),
    "begin_capture": (_POINTER, _LONG),
    "end_capture": (None,),
    "touch": (None, _POINTER),
    "count_calls": (_LONG, _POINTER),
    "check_memory": (_TEXT, _POINTER),
    "replay": (_TEXT, _POINTER, _LONG, _LONG),
    "destroy": (None, _POINTER),
}
VIEWS = {
    "_reshape_alias", "as_strided", "is_set_to", "resize_", "set_", "unfold", "view",
    "view_as_complex", "view_as_real",
}  # fmt: skip
# These are composite, and choose a device's code inside.
DISPATCHED_INSIDE = {"copy_", "convolution"}


@functools.cache
def library():
    loaded = ctypes.CDLL(str(_built()))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype = result
        function.argtypes = arguments
    return loaded


def add_operators():
    """Add those that a real CUDA build has, by the table that torch's wheel carries."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    on_cuda = re.compile(r"^ +([\w, ]*\bCUDA\b[\w, ]*|structured_delegate|ufunc_inner_loop):", re.M)
    for entry in table.read_text().split("\n- func: ")[1:]:  # a YAML parser takes seconds
        name = entry.partition("(")[0]
        on_cpu = torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU")
        if name in DISPATCHED_INSIDE or (on_cpu and on_cuda.search(entry)):
            library().add_operator(name.encode(), name.partition(".")[0] in VIEWS)


def _built():
    """The shared library. It is built once for these sources and this torch."""
    home = Path(torch.__file__).resolve().parent
    sources = [path.read_text() for path in sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")])]
    key = hashlib.sha256(repr([sources, home, torch.__version__]).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sh_compile-tests")
    path = cache / f"standin-{key}.so"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            output = Path(scratch, path.name)
            command = ["c++", "-std=c++20", "-O0", "-shared", "-fPIC", f"-I{home}/include"]
            linking = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, FOLDER / "device.cpp", "-o", output, *linking], check=True)
            output.replace(path)
    return path
