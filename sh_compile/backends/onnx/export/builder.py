"""Builds an ONNX graph, in which nothing is computed twice and sizes are symbols."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

OPSET = 18
IR_VERSION = 8

Size = int | torch.SymInt


def expression(size: Size) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class Builder:
    """Adds nodes to an ONNX graph, and reuses any node that it has already made."""

    def __init__(self, model: ir.Model | None = None) -> None:
        """Add to ``model``, or to a new one."""
        empty = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="sh_compile")
        self.model = model or ir.Model(empty, ir_version=IR_VERSION, producer_name="sh_compile")
        self.graph = self.model.graph
        self._made: dict[object, Any] = {}
        self._symbols: dict[sympy.Expr, tuple[ir.Value, int]] = {}

    def add_input(self, name: str, like: Tensor, dims: Sequence[int | str]) -> ir.Value:
        value = ir.val(name, from_torch_dtype(like.dtype), ir.Shape(dims))
        self.graph.inputs.append(value)
        for dim, size in enumerate(like.shape):
            self._symbols.setdefault(expression(size), (value, dim))
        return value

    def add_output(
        self, name: str, value: ir.Value, like: Tensor, dims: Sequence[int | str]
    ) -> None:
        if value.producer() is None or value.is_graph_output():
            value = self.op("Identity", value)
        value.name = name
        value.shape = ir.Shape(dims)
        value.dtype = from_torch_dtype(like.dtype)
        self.graph.outputs.append(value)

    def note_shape(self, value: ir.Value, shape: Sequence[Size]) -> ir.Value:
        """Record a value's shape for the peephole passes.

        Equal symbolic sizes get equal names, and an input's sizes keep their own.
        """
        if value.shape is None:
            value.shape = ir.Shape(list(map(self._dim, map(expression, shape))))
        return value

    def op(self, kind: str, *inputs: ir.Value | None, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node of the ONNX type ``kind``. Return its output, or a list if it has several."""
        key = kind, inputs, id(attributes["body"]) if "body" in attributes else repr(attributes)
        if key not in self._made:
            name = f"{kind}_{len(self._made)}"
            node = ir.node(kind, inputs, attributes, num_outputs=outputs, name=name)
            for number, value in enumerate(node.outputs):
                value.name = f"{name}_{number}"
            # Whatever does not depend on a loop's inputs is computed once, before it.
            inside = [x.graph for x in inputs if x is not None and x.graph is not self.graph]
            (inside[0] if inside else self.graph).append(node)  # type: ignore[union-attr]
            self._made[key] = node.outputs[0] if outputs == 1 else list(node.outputs)
        return self._made[key]

    def body(
        self, inputs: Sequence[Tensor], write: Callable[[list[ir.Value]], Sequence[ir.Value]]
    ) -> ir.Graph:
        """Build a loop's graph.

        ``write`` takes values like ``inputs``, and returns typed results.
        """
        name = f"body_{len(self._made)}"
        self._made[name] = None
        given = [ir.val(f"{name}_{n}", from_torch_dtype(x.dtype)) for n, x in enumerate(inputs)]
        for value, x in zip(given, inputs, strict=True):
            self.note_shape(value, x.shape)
        graph = ir.Graph(given, [], nodes=[], name=name)
        for number, value in enumerate(write(given)):
            result = ir.val(f"{name}_result_{number}", value.dtype, value.shape)
            graph.append(ir.node("Identity", [value], outputs=[result], name=result.name))
            graph.outputs.append(result)
        return graph

    def weight(self, tensor: Tensor, name: str | None = None) -> ir.Value:
        """Add an initializer. Tied weights share their memory, and so become one."""
        # A small constant is recognised by its values, and any other tensor by its address.
        small = tensor.numel() <= 64 and name is None
        contents = repr(tensor.tolist()) if small else (tensor.data_ptr(), tensor.stride())
        if (key := (contents, tensor.shape, tensor.dtype)) not in self._made:
            name = name or f"constant_{len(self._made)}"
            value = ir.val(name, const_value=TorchTensor(tensor.detach(), name=name))
            value.dtype = from_torch_dtype(tensor.dtype)
            value.shape = ir.Shape(tensor.shape)
            self.graph.register_initializer(value)
            self._made[key] = value
        return self._made[key]

    def later_weight(
        self, compute: Callable[[], Tensor], dtype: ir.DataType, shape: Sequence[int]
    ) -> ir.Value:
        """Add an initializer whose values are computed only as the file is written."""
        name = f"weight_{len(self._made)}"
        self._made[name] = None

        def values() -> ir.Tensor:
            array = compute().numpy(force=True).astype(dtype.numpy(), order="C")
            return ir.Tensor(array.reshape(shape), dtype)

        tensor = ir.LazyTensor(values, dtype, ir.Shape(shape), name=name)
        value = ir.val(name, dtype, shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def constant(self, values: Any, dtype: torch.dtype = torch.int64) -> ir.Value:
        if isinstance(values, torch.SymInt):
            # Sizes are on the CPU. Only Range takes one to a GPU without a copy, and ONNX Runtime
            # makes no CUDA graph of a model that copies.
            alone = self.range(values, values + 1, 1, torch.int64)
            return self.cast(self.op("Gather", alone, self.constant(0)), dtype)
        exact = torch.float64 if dtype.is_floating_point else None
        return self.weight(torch.tensor(values, dtype=exact).to(dtype))

    def range(self, start: Any, end: Any, step: Any, dtype: torch.dtype) -> ir.Value:
        bounds = (
            self.cast(self.op("Squeeze", self.sizes([x])), dtype)
            if isinstance(x, torch.SymInt)
            else self.constant(x, dtype)
            for x in (start, end, step)
        )
        return self.op("Range", *bounds)

    def cast(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        wanted = from_torch_dtype(dtype)
        if value.dtype != wanted:
            value = self.op("Cast", value, to=int(wanted))
            value.dtype = wanted
        return value

    def sizes(self, sizes: Sequence[Size]) -> ir.Value:
        """Return the sizes as an int64 vector. Symbolic ones are read from the inputs' shapes."""
        exprs = list(map(expression, sizes))
        if all(expr.is_number for expr in exprs):
            return self.constant(list(map(int, exprs)))
        parts = list(map(self._size, exprs))
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def reshape(self, value: ir.Value, shape: Sequence[Size]) -> ir.Value:
        empty = 0 in map(expression, shape)
        sizes = shape
        # A single symbolic size can be -1, which makes the shape a constant.
        if not empty and sum(not expression(size).is_number for size in shape) == 1:
            sizes = [size if expression(size).is_number else -1 for size in shape]
        reshaped = self.op("Reshape", value, self.sizes(sizes), allowzero=int(empty))
        return self.note_shape(reshaped, shape)

    def _dim(self, expr: sympy.Expr) -> int | str:
        if expr.is_number:
            return int(expr)
        value, dim = self._symbols.get(expr, (None, 0))
        return str(value.shape[dim] if value and value.shape else expr)

    def _size(self, expr: sympy.Expr) -> ir.Value:
        if expr.is_number:
            return self.constant([int(expr)])
        if expr.is_Symbol:
            value, dim = self._symbols[expr]
            return self.op("Shape", value, start=dim, end=dim + 1)
        kind = {"FloorDiv": "Div", "CleanDiv": "Div"}.get(type(expr).__name__, type(expr).__name__)
        if kind not in ("Add", "Mul", "Div", "Max", "Min"):
            raise NotImplementedError(f"the size {expr}")
        return functools.reduce(functools.partial(self.op, kind), map(self._size, expr.args))
