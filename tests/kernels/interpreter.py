"""Mends Triton's interpreter, which runs a kernel in numpy, for the tests that use it."""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def mend():
    """Call it once, with ``TRITON_INTERPRET=1`` set before Triton was imported."""
    _compute_with_bfloat16()
    _patch_the_language_once()
    _loop_over_scalars()
    # It would test each integer operation for overflow, and then ignore the result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _as_float32(handle):
    """The interpreter holds bfloat16 as its bits, which numpy would take for integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _as_bfloat16(numbers):
    """Round to the nearest, and to even among equals, as a GPU does."""
    bits = np.ascontiguousarray(numbers, np.float32).view(np.uint32).reshape(numbers.shape)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(numbers), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _compute_with_bfloat16():
    """Casts and matmuls are all that our kernels do in that type."""
    cast = InterpreterBuilder.cast_impl
    dot = InterpreterBuilder.create_dot

    def cast_impl(builder, source, target):
        if target.scalar == tl.bfloat16:
            return _as_bfloat16(_as_float32(source).data.astype(np.float32))
        return cast(builder, _as_float32(source), target)

    def create_dot(builder, a, b, *rest):
        return dot(builder, _as_float32(a), _as_float32(b), *rest)

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_dot = create_dot


def _loop_over_scalars():
    """Triton 3.6 makes a loop's bound by ``int`` of an array, which numpy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


def _patch_the_language_once():
    """Each call of a function inside a kernel would patch it again, which takes most time."""
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = set()

    def call_function(function, *args, **kwargs):
        if id(function.fn.__globals__) not in patched:
            patched.add(id(function.fn.__globals__))
            patch(function.fn)
        return function.rewrite()(*args, **kwargs)

    def call_kernel(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_function
    interpreter.GridExecutor.__call__ = call_kernel
