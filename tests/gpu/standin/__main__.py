"""Runs a module or a script on the stand-in, with the arguments that Python would take."""

import runpy
import sys

from . import install

arguments = sys.argv[1:]
with_triton = arguments[:1] == ["--triton"]
if with_triton:
    del arguments[0]
if arguments in ([], ["-m"]):
    sys.exit("usage: python -m tests.gpu.standin [--triton] (-m MODULE | SCRIPT) [ARGUMENT ...]")

install(triton=with_triton)
if arguments[0] == "-m":
    sys.argv = arguments[1:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = arguments
    runpy.run_path(sys.argv[0], run_name="__main__")
