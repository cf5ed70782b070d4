"""Runs a function on fake tensors, and writes down each ATen operation as ONNX.

An operation without a rule is decomposed by torch until there is one. ``torch.onnx.export`` would
cover more operations, but takes several times as long, and cannot be told to keep to the operators
that the CUDA provider runs or to leave a state's scatter bare.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ....ops.loops import Body, Tensors, scan
from ....passes import pipeline
from .builder import Builder
from .rules import RULES, Translator

Dims = Sequence[int | str]


class UntranslatableError(Exception):
    """An operation, named by the message, has no form in standard ONNX."""


class Recorder(TorchDispatchMode):
    """A dispatch mode that translates each ATen operation that runs under it into ONNX nodes."""

    def __init__(self, weights: Mapping[str, Tensor], device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.builder = Builder()
        self.device = device
        self.fake_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        self.names = {id(weight): name for name, weight in weights.items()}
        self.values: dict[int, tuple[Tensor, ir.Value]] = {}  # holds the tensor, to hold its id
        self.symbols: dict[str, torch.SymInt] = {}
        self.translator = Translator(self.builder, self.value)

    def add_input(self, name: str, dims: Dims, dtype: str) -> Tensor:
        shape = [self._symbol(dim) if isinstance(dim, str) else dim for dim in dims]
        with self.fake_mode:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        self.values[id(tensor)] = tensor, self.builder.add_input(name, tensor, dims)
        return tensor

    def run(self, function: Callable[..., Any], *inputs: Tensor | None) -> Any:
        """Record a call of the function. Raise if its graph would hold only for some sizes."""
        # In inference mode, operations such as matmul reach us before torch takes them apart.
        with torch.inference_mode(), self.fake_mode, self, _KeepLoops(self):
            results = function(*inputs)
        assert self.fake_mode.shape_env is not None
        # Try each guard that tracing has added on sizes other than the example's.
        others = {size.node._expr: 3 * size.node.hint + 2 for size in self.symbols.values()}
        for guard in self.fake_mode.shape_env.guards:
            if not guard.expr.subs(others):
                raise RuntimeError(f"the graph would hold only for some sizes: {guard.sloc}")
        return results

    def scan(self, body: Body, state: Tensors, sequences: Tensors) -> tuple[Tensors, Tensors]:
        """Record a call of ``ops.loops.scan`` as one ONNX Scan node."""
        with _disable_current_modes(), self.fake_mode:
            items = [x.new_empty(x.shape[1:]) for x in sequences]
            inputs = [*(x.new_empty(x.shape) for x in state), *items]
            results = list[Tensor]()

        def write(values: list[ir.Value]) -> list[ir.Value]:
            self.values |= {id(x): (x, value) for x, value in zip(inputs, values, strict=True)}
            results.extend(itertools.chain(*body(inputs[: len(state)], items)))
            return list(map(self.value, results))

        attributes = {"body": self.builder.body(inputs, write), "num_scan_inputs": len(sequences)}
        operands = map(self.value, (*state, *sequences))
        values = tree_leaves(self.builder.op("Scan", *operands, outputs=len(results), **attributes))
        with _disable_current_modes(), self.fake_mode:
            last = [x.new_empty(x.shape) for x in state]
            stacked = [x.new_empty(sequences[0].shape[0], *x.shape) for x in results[len(state) :]]
        for x, value in zip((*last, *stacked), values, strict=True):
            self.values[id(x)] = x, self.translator.typed(value, x)
        return last, stacked

    def add_output(self, name: str, tensor: Tensor, dims: Dims) -> None:
        self.builder.add_output(name, self.value(tensor), tensor, dims)

    def finish(self) -> ir.Model:
        return pipeline.tidy_onnx(self.builder.model)

    def value(self, tensor: Tensor) -> ir.Value:
        if isinstance(tensor, FakeTensor):
            return self.values[id(tensor)][1]
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return self.builder.weight(real, self.names.get(id(tensor)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.__name__.startswith(("sym_", "is_", "_assert")):
            return func(*args, **kwargs)
        if func is torch.ops.aten.polar.default:  # its fake kernel would fix the sizes
            with self:
                parts = torch.stack([args[1].cos(), args[1].sin()], -1)
                return torch.view_as_complex(args[0][..., None] * parts)
        if (rule := RULES.get(func.overloadpacket.__name__)) is not None:
            result = func(*args, **kwargs)
            named = {a.name: a.default_value for a in func._schema.arguments}
            named |= dict(zip(named, args, strict=False)) | kwargs
            with _disable_current_modes():
                values = rule(self.translator, result, *named.values())
            if values is not NotImplemented:
                for tensor, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
                    self.values[id(tensor)] = tensor, self.translator.typed(value, tensor)
                return result
        with self:
            result = func.decompose(*args, **kwargs)
            decomposes = func in decomposition_table and not func._schema.is_mutable
            if result is NotImplemented and decomposes:
                result = decomposition_table[func](*args, **kwargs)
        if result is NotImplemented:
            raise UntranslatableError(str(func))
        return result

    def _symbol(self, name: str) -> torch.SymInt:
        if name not in self.symbols:
            env = self.fake_mode.shape_env
            hint = 3 + 2 * len(self.symbols)  # an example size above 1, and another for each symbol
            assert env is not None
            symbol = env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
            self.symbols[name] = env.create_symintnode(symbol, hint=hint)  # type: ignore[assignment]
        return self.symbols[name]


class _KeepLoops(TorchFunctionMode):
    """Hands calls of ``scan`` to the recorder, so that they are not unrolled."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.recorder.scan if func is scan else func)(*args, **(kwargs or {}))
