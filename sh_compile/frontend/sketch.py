"""A light trace of a model, with a symbolic number of rows, of tokens, or of both.

Such a *sketch* serves the proofs that an export of one row cannot give: that rows are independent
(``rows.py``), and that branches on the tokens change nothing (``paths.py``). It is only read, never
run. So it need not be functional, and is quicker than an export.

Writes in place stay in it. When a tensor is read after a write to another view of its memory, a
node ``overwritten(tensor, write)`` shows that dependence.
"""

import contextlib
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Node
from torch.fx.experimental import symbolic_shapes
from torch.utils._python_dispatch import TorchDispatchMode

from ..passes import Absence, Facts, Origin, overwritten, set_facts, set_origin
from . import lines, patches
from .decoder import Decoder, device_of, module_name
from .values import upper_bound

aten = torch.ops.aten


@dataclass(frozen=True)
class Example:
    """The shape of the tokens on which a model is traced, and which of its sizes are symbolic."""

    rows: int
    tokens: int
    any_rows: bool = True
    any_tokens: bool = False


@dataclass(frozen=True)
class Sketch:
    """The result of ``Sketcher.trace``."""

    graph: fx.GraphModule  # forward(tokens) -> logits
    rows: sympy.Expr  # a number if the trace holds for the example's rows alone
    guards: frozenset[sympy.Basic]  # the conditions on sizes under which the trace holds
    nodes: dict[int, Node]  # the first node of each traced tensor, by the tensor's id
    written: Collection[int]  # the storages that were changed in place

    def about_node(self, absence: Absence[Tensor]) -> Absence[Node] | None:
        """Turn a statement about a traced tensor into one about its node.

        Return None if the tensor has no node, or was written to, so that its values may have
        changed.
        """
        x = absence.of
        if id(x) not in self.nodes or (_storage(x) in self.written and not absence.is_empty):
            return None
        return Absence(self.nodes[id(x)], *absence[1:])


class Sketcher(TorchDispatchMode):
    """Makes one sketch. If the model fails, ``guards`` still tells under which conditions."""

    def __init__(self, example: Example, decomposed: Collection[Any] = ()) -> None:
        """``decomposed`` has the operations to record as their parts."""
        super().__init__()
        self.example = example
        self.decomposed = decomposed
        self.env = symbolic_shapes.ShapeEnv()
        self.graph = fx.Graph()
        self.modules = [""]  # the paths of the modules that are running, the innermost last
        self.nodes: dict[int, Node] = {}  # by the tensor's id; the node keeps the tensor alive
        self.first_nodes: dict[int, Node] = {}
        self.writes: dict[int, Node] = {}  # the last write to each storage

    @property
    def guards(self) -> frozenset[sympy.Basic]:
        return frozenset(guard.expr for guard in self.env.guards)

    def trace(self, decoder: Decoder, name: str) -> Sketch:
        """Run the decoder on fake tokens, and record its operations. ``name`` is for messages."""
        fake = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True, static_shapes=True)
        tokens = self._tokens(fake, device_of(decoder))
        self._note(self.graph.placeholder("tokens"), tokens)
        # In inference mode operations arrive whole, as they do in an export.
        with (
            patches.tracing(),
            patches.without_torch_compile(),
            torch.inference_mode(),
            enable_python_dispatcher(),
            self._watching(decoder),
            fake,
            self,
        ):
            self.graph.output(self._read(decoder(tokens)))
        gm = fx.GraphModule(torch.nn.Module(), fx.Graph())
        gm._graph = self.graph  # without its code, for which a sketch has no use
        self.graph.owning_module = gm
        set_facts(gm, Facts(name, tokens.device, fake))
        rows = tokens.shape[0]
        count = rows.node.expr if isinstance(rows, torch.SymInt) else sympy.Integer(rows)
        return Sketch(gm, count, self.guards, self.first_nodes, set(self.writes))

    def _tokens(self, fake: FakeTensorMode, device: torch.device) -> Tensor:
        example = self.example
        kinds = symbolic_shapes.DimDynamic
        dims = [
            kinds.DYNAMIC if is_symbolic else kinds.STATIC
            for is_symbolic in (example.any_rows, example.any_tokens)
        ]
        return fake.from_tensor(
            torch.zeros(example.rows, example.tokens, dtype=torch.int64, device=device),
            static_shapes=False,
            symbolic_context=symbolic_shapes.StatelessSymbolicContext(dims),
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in self.decomposed:
            with self:
                return op.decompose(*args, **kwargs)
        # torch chooses a convolution's kernel by the number of rows, which changes no result.
        with self.env.suppress_guards() if "conv" in op.__name__ else contextlib.nullcontext():
            result = op(*args, **kwargs)
        if isinstance(result, Tensor | list | tuple) or op is aten.item.default:
            given = fx.node.map_aggregate((args, kwargs), self._as_argument)
            node = self._note(self.graph.call_function(op, *given), result)
            if op._schema.is_mutable and isinstance(result, FakeTensor):
                self.writes[_storage(result)] = node
        if isinstance(result, torch.SymInt) and op is aten.item.default:
            if (most := upper_bound(self._read(args[0]))) is not None:
                torch._check(result <= most)  # so that the model's own assert of that passes
        return result

    def _as_argument(self, x: Any) -> Any:
        return self._read(x) if isinstance(x, Tensor) else x

    def _read(self, x: Tensor) -> Node:
        """Return a tensor's node, with whatever has since been written through another view."""
        node = self.nodes.get(id(x)) or self._note(self.graph.placeholder("constant"), x)
        write = self.writes.get(_storage(x)) if isinstance(x, FakeTensor) else None
        if write is not None and write > node:
            return self._note(self.graph.call_function(overwritten, (node, write)), x)
        return node

    @contextlib.contextmanager
    def _watching(self, decoder: Decoder) -> Iterator[None]:
        """Keep track of the module that is running."""

        def leave(*_: object) -> None:
            self.modules.pop()

        with contextlib.ExitStack() as hooks:
            for path, module in decoder.named_modules():
                enter = module.register_forward_pre_hook(lambda *_, p=path: self.modules.append(p))
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def _note(self, node: Node, value: Any) -> Node:
        node.meta["val"] = value
        set_origin(node, Origin(module_name(self.modules[-1]), line=lines.of_caller()))
        if isinstance(value, Tensor):
            self.nodes[id(value)] = node
            self.first_nodes.setdefault(id(value), node)
        elif isinstance(value, list | tuple):
            for number, part in enumerate(value):
                if isinstance(part, Tensor):
                    self._note(self.graph.call_function(operator.getitem, (node, number)), part)
        return node


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata
