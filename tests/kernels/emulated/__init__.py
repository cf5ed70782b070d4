"""Runs the C++ kernels as built for another processor, under qemu, behind torch's own operators.

Only the kernels are emulated. ``stand_in.h`` makes a program of them, and explains what goes
through its pipes.
"""

import contextlib
import functools
import struct
import subprocess
from pathlib import Path

import torch

from sh_compile.kernels.build import FLAGS, SOURCES
from ..cases import OPERATORS

# In the order of `ScalarType` in the stand-in.
TYPE_NAMES = "uint8 int8 bool int16 float16 bfloat16 int32 float32 int64 float64 uint16"
TYPES = [getattr(torch, name) for name in TYPE_NAMES.split()]


def build_program(compiler, program):
    """``compiler`` is a command with its flags for the processor."""
    include = f"-I{Path(__file__).parent}"
    command = [*compiler, *FLAGS, "-static", include, SOURCES / "operators.cpp", "-o", program]
    subprocess.run(command, check=True)


@contextlib.contextmanager
def emulated_kernels(command):
    """Let the program that ``command`` starts be the CPU kernel of each of our operators."""
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
        torch.library._scoped_library("sh_compile", "IMPL") as library,
    ):
        for operator in OPERATORS:
            library.impl(operator, functools.partial(_call, process, operator._schema), "CPU")
        yield


def _call(process, schema, *operands):
    # The dispatcher leaves out the last operands if they have their default values.
    defaults = (argument.default_value for argument in schema.arguments[len(operands) :])
    given = list(zip(schema.arguments, [*operands, *defaults], strict=True))
    name = schema.name.removeprefix("sh_compile::")
    process.stdin.write(_text(name) + b"".join(_encoded(x, each.type) for each, x in given))
    process.stdin.flush()

    if error := _read(process, _read_integer(process)):
        raise RuntimeError(error.decode())
    if schema.returns:
        results = tuple(_read_tensor(process) for _ in schema.returns)
        return results if len(results) > 1 else results[0]
    for argument, x in given:
        if argument.type.kind() == "TensorType":
            written = _read_tensor(process)
            if argument.is_write:
                x.copy_(written)
    return None


def _integers(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def _text(text):
    return _integers(len(text.encode())) + text.encode()


def _encoded(x, schema_type):
    match schema_type.kind():
        case "OptionalType" if x is None:
            return _integers(0)
        case "OptionalType":
            return _integers(1) + _encoded(x, schema_type.getElementType())
        case "ListType":
            items = (_encoded(item, schema_type.getElementType()) for item in x)
            return _integers(len(x)) + b"".join(items)
        case "TensorType":
            dense = torch.empty(x.numel(), dtype=x.dtype).copy_(x.detach().flatten())
            contents = dense.view(torch.uint8).numpy().tobytes()
            return _integers(TYPES.index(x.dtype), x.ndim, *x.shape) + contents
        case "StringType":
            return _text(x)
        case "FloatType":
            return struct.pack("d", x)
    return _integers(x)


def _read(process, count):
    data = process.stdout.read(count)
    assert len(data) == count, f"the kernels' program has ended with status {process.wait()}"
    return data


def _read_integer(process):
    return struct.unpack("q", _read(process, 8))[0]


def _read_tensor(process):
    dtype = TYPES[_read_integer(process)]
    sizes = [_read_integer(process) for _ in range(_read_integer(process))]
    x = torch.empty(sizes, dtype=dtype)
    if x.numel():
        x.view(-1).copy_(torch.frombuffer(bytearray(_read(process, x.nbytes)), dtype=dtype))
    return x
