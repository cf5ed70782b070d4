"""Trace a model with a symbolic number of rows, of which the capture of one row says nothing.

The trace is only read, never run. So it need not be functional, and takes a sixth of an export's
time.
"""

import contextlib
import operator
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..errors import UnsupportedModelError, first_line
from ..passes import EXAMPLE_LENGTH, Facts, Origin, holds_up_to, overwritten, set_facts, set_origin
from . import lines, patches
from .compiling import is_library
from .decoder import Decoder, device_of, module_name
from .values import upper_bound

EXAMPLE_ROWS = 7, 11
MOST_ROWS = 2**16
aten = torch.ops.aten


class UntracedError(Exception):
    """The model has no trace that holds for any number of rows."""


def trace_rows(decoder: Decoder, name: str, length: int = EXAMPLE_LENGTH) -> fx.GraphModule:
    """``forward(tokens [B, length]) -> logits``, for every B from 2 on."""
    for rows in EXAMPLE_ROWS:  # the second shows whether the model only branches at the first
        try:
            with _conditions() as tested:
                gm, guards = _trace(decoder, name, rows, length)
        except Exception as error:
            raise UntracedError(first_line(error)) from error
        if guards is None:
            continue
        if any(holds_up_to(guard, 2, MOST_ROWS) < MOST_ROWS for guard in guards):
            raise UnsupportedModelError(name, "forward", "it branches on the number of rows")
        if any(len({x.subs(dict.fromkeys(x.free_symbols, n)) for n in (1, 2)}) > 1 for x in tested):
            raise UntracedError("it takes another path for a single row")
        return gm
    raise UntracedError("it loops over the rows, or fixes their number")


@contextlib.contextmanager
def _conditions() -> Iterator[set[Any]]:
    """Those that the model's own code tests. Tracing takes a size not to be 1, without a guard."""
    tested = set()

    def note(condition: torch.SymBool, frame: FrameType) -> None:
        if not is_library(frame):
            tested.add(condition.node.expr)

    with patches.answering_conditions(note):
        yield tested


def _trace(
    decoder: Decoder, name: str, rows: int, length: int
) -> tuple[fx.GraphModule, list[Any] | None]:
    """With its guards, or None if it holds for this number of rows alone."""
    env = symbolic_shapes.ShapeEnv()
    kinds = symbolic_shapes.DimDynamic
    fake = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True, static_shapes=True)
    tokens = fake.from_tensor(
        torch.zeros(rows, length, dtype=torch.int64, device=device_of(decoder)),
        static_shapes=False,
        symbolic_context=symbolic_shapes.StatelessSymbolicContext([kinds.DYNAMIC, kinds.STATIC]),
    )
    tracer = _Tracer(tokens, env)
    # In inference mode operations arrive whole, as they do in an export.
    with (
        patches.tracing(),
        torch.inference_mode(),
        enable_python_dispatcher(),
        patches.without_torch_compile(),
        tracer.watching(decoder),
        fake,
        tracer,
    ):
        tracer.graph.output(tracer.read(decoder(tokens)))
    gm = fx.GraphModule(torch.nn.Module(), fx.Graph())
    gm._graph, tracer.graph.owning_module = tracer.graph, gm  # it has no use for code
    set_facts(gm, Facts(name, tokens.device, fake))
    symbol = tokens.shape[0].node.expr  # type: ignore[attr-defined]
    guards = [guard.expr for guard in env.guards if guard.expr.free_symbols == {symbol}]
    return gm, None if symbol.is_number else guards


class _Tracer(TorchDispatchMode):
    def __init__(self, tokens: Tensor, env: symbolic_shapes.ShapeEnv) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.modules = [""]
        self.env = env
        self.nodes: dict[int, Node] = {}  # by the tensor's id; the node keeps the tensor alive
        self.writes: dict[int, Node] = {}  # the last one to each storage
        self._note(self.graph.placeholder("tokens"), tokens)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.split_with_sizes.default and has_free_unbacked_symbols(args[1]):
            raise UntracedError("it groups the tokens of all rows by expert")
        # torch chooses a convolution's kernel by the number of rows, which changes no result.
        with self.env.suppress_guards() if "conv" in op.__name__ else contextlib.nullcontext():
            result = op(*args, **(kwargs or {}))
        if isinstance(result, Tensor | list | tuple):
            given = tree_map_only(Tensor, self.read, (args, kwargs or {}))
            node = self._note(self.graph.call_function(op, *given), result)
            if op._schema.is_mutable and isinstance(result, FakeTensor):
                self.writes[_storage(result)] = node
        elif isinstance(result, torch.SymInt) and op is aten.item.default:
            if (most := upper_bound(self.read(args[0]))) is not None:
                torch._check(result <= most)  # as the model may assert
        return result

    def read(self, x: Tensor) -> Node:
        """Its node, and with it whatever has since been written through another view."""
        node = self.nodes.get(id(x)) or self._note(self.graph.placeholder("constant"), x)
        write = self.writes.get(_storage(x)) if isinstance(x, FakeTensor) else None
        if write is not None and write > node:
            return self._note(self.graph.call_function(overwritten, (node, write)), x)
        return node

    @contextlib.contextmanager
    def watching(self, decoder: Decoder) -> Iterator[None]:
        """Keep track of the module that is running."""
        with contextlib.ExitStack() as hooks:
            for path, module in decoder.named_modules():
                for hook in (
                    module.register_forward_pre_hook(lambda *_, p=path: self.modules.append(p)),
                    module.register_forward_hook(lambda *_: self.modules.__delitem__(-1)),
                ):
                    hooks.callback(hook.remove)
            yield

    def _note(self, node: Node, value: Any) -> Node:
        node.meta["val"] = value
        set_origin(node, Origin(module_name(self.modules[-1]), line=lines.of_caller()))
        if isinstance(value, Tensor):
            self.nodes[id(value)] = node
        else:
            for number, part in enumerate(value):
                if isinstance(part, Tensor):
                    self._note(self.graph.call_function(operator.getitem, (node, number)), part)
        return node


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata
