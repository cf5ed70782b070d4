"""Capture a model's cache-free forward pass over one sequence, as a functional ATen graph."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from .errors import UnsupportedModelError, first_line
from .report import Limit

EXAMPLE_LENGTH = 13
SMALL_BUFFER = 2**14  # elements; larger ones are weights or tables, which no forward pass changes
VIEW_OR_COPY = ("to", "type_as", "reshape", "contiguous", "dropout", "detach_")

Call = Callable[[nn.Module, Tensor], Any]


def shadow(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode that shares the weights, and that we may change as we like."""
    memo: dict[int, Any] = {}
    modules = list(model.modules())
    for module in modules:
        memo[id(module)] = object.__new__(type(module))
        own = [*module._parameters.values(), *vars(module).values()]
        large = [b for b in module._buffers.values() if b is not None and b.numel() > SMALL_BUFFER]
        memo |= {id(x): x for x in own + large if isinstance(x, Tensor)}
    for module in modules:
        for name, value in vars(module).items():
            with contextlib.suppress(Exception):  # what cannot be copied, such as a lock, is shared
                value = copy.deepcopy(value, memo)
            vars(memo[id(module)])[name] = value
        memo[id(module)].training = False  # not eval(), which may merge adapters into the weights
    return memo[id(model)]


def call_plain(model: nn.Module, tokens: Tensor) -> Any:
    mask = inspect.signature(model.forward).parameters.get("attention_mask")
    if mask is not None and mask.default is mask.empty:
        return model(tokens, attention_mask=torch.ones_like(tokens))
    return model(tokens)


class Decoder(nn.Module):
    """Any model, as a function from token ids to logits."""

    def __init__(self, model: nn.Module, call: Call = call_plain) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, tokens: Tensor) -> Tensor:
        output = self.call(self.model, tokens)
        if isinstance(output, dict) or hasattr(output, "logits"):
            output = output.get("logits") if isinstance(output, dict) else output.logits
        elif isinstance(output, tuple | list) and output:
            output = output[0]
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise UnsupportedModelError(
                type(self.model).__name__,
                "forward",
                "it returns no logits: give a decoder with its language-model head, not an encoder",
            )
        return output


def device_of(model: nn.Module) -> torch.device:
    return next((x.device for x in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def capture(decoder: Decoder, name: str) -> fx.GraphModule:
    """``forward(tokens [1, T]) -> logits``. ``meta`` says for which lengths the graph holds."""
    device = device_of(decoder)
    for module in decoder.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
            _read_mask_as_given(module)
    example = torch.arange(EXAMPLE_LENGTH, device=device)[None] % 2
    program = export(decoder, (example,), ({1: Dim.DYNAMIC},), name)
    gm = to_graph_module(program, name)
    (tokens,) = gm.graph.find_nodes(op="placeholder")
    tokens.target = tokens.name = "tokens"
    output = gm.graph.output_node()
    output.args = (output.args[0][0],)  # type: ignore[index]
    gm.recompile()
    limit, doubtful = _lengths(program, tokens.meta["val"].shape[1])
    gm.meta |= {"device": device, "limit": limit, "doubtful_lengths": doubtful}
    gm.meta["fake_mode"] = tokens.meta["val"].fake_mode
    return gm


def export(module: nn.Module, args: tuple[Any, ...], shapes: Any, name: str) -> ExportedProgram:
    try:
        with quietly(), _no_fast_path(), torch.inference_mode(False), torch.no_grad():
            program = torch.export.export(module, args, dynamic_shapes=shapes)
            # Functionalising takes twice as long as the export, and most models do not need it.
            return program if _is_functional(program) else program.run_decompositions({})
    except UnsupportedModelError:
        raise
    except Exception as error:
        reason = first_line(error)
        if "specialized it to be a constant" in str(error):
            reason = "it loops over the tokens or fixes their number"
        elif "data-dependent" in str(error):
            reason = "its Python code branches or loops on the values in a tensor"
        raise UnsupportedModelError(
            _culprit(error, module) or name, "torch.export", reason
        ) from error


def _is_functional(program: ExportedProgram) -> bool:
    """Whether it changes no tensor, and has only operations that ``normalize`` expects."""

    def is_plain(target: Any) -> bool:
        if not isinstance(target, torch._ops.OpOverload):
            return not isinstance(target, torch._ops.HigherOrderOperator)
        if target.overloadpacket.__name__ in VIEW_OR_COPY:
            return True
        aliases = any(a.alias_info for a in target._schema.arguments)
        aliases |= torch.Tag.maybe_aliasing_or_mutating in target.tags
        return not target._schema.is_mutable and not (aliases and target._can_decompose())

    plain_weights = all(type(w) in (Tensor, nn.Parameter) for w in program.state_dict.values())
    return plain_weights and all(is_plain(node.target) for node in program.graph.nodes)


def to_graph_module(program: ExportedProgram, name: str) -> fx.GraphModule:
    """The program's graph, with weights as attributes that share the model's memory."""
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            target = str(spec.target).removeprefix("model.")
            raise UnsupportedModelError(target, "copy_", "the forward pass changes this tensor")
    stored = {**program.state_dict, **program.constants}
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    graph, attributes, new = fx.Graph(), {}, dict[fx.Node, Any]()
    for node in sorted(program.graph.nodes, key=lambda n: not _is_input(n, specs)):
        if node.op == "placeholder" and not _is_input(node, specs):
            target = str(specs[node.name].target)
            path = target.removeprefix("model.")
            attributes[path] = stored[target]
            new[node] = graph.get_attr(path)
        elif str(node.target).startswith(("aten._assert", "aten.sym_constrain")):
            continue
        else:
            new[node] = graph.node_copy(node, new.__getitem__)
        stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        module = stack[-1].removeprefix("model").removeprefix(".") if stack else ""
        new[node].meta = {"val": node.meta.get("val"), "module": module}
        _check_static(new[node], module or name)
    gm = fx.GraphModule(attributes, graph)
    gm.meta = {"model": name}
    return gm


def _is_input(node: fx.Node, specs: dict[str, Any]) -> bool:
    return node.op == "placeholder" and specs[node.name].kind == InputKind.USER_INPUT


def _check_static(node: fx.Node, module: str) -> None:
    if node.op == "get_attr" and node.meta["val"] is None:
        raise UnsupportedModelError(module, str(node.target), "it has control flow in its graph")
    if torch.fx.experimental.symbolic_shapes.has_free_unbacked_symbols(node.meta["val"]):
        raise UnsupportedModelError(module, str(node.target), "a size depends on the tokens")


def _lengths(program: ExportedProgram, length: torch.SymInt) -> tuple[Limit | None, list[int]]:
    """Up to which length the trace holds, and the short lengths for which it may not."""
    symbol, env = length.node.expr, length.node.shape_env
    guards = {guard.expr for guard in env.guards}
    guards |= {a.expr for asserts in env.deferred_runtime_asserts.values() for a in asserts}
    guards = {guard for guard in guards if guard.free_symbols == {symbol}}
    bounds = program.range_constraints[symbol]
    top = int(min(bounds.upper, 2**31))

    @functools.cache
    def holds(tokens: int) -> bool:
        # table[:T] is contiguous just when it is the whole table. That is no branch of the model's.
        relevant = (g for g in guards if tokens < top or not isinstance(g, sympy.Ne))
        return tokens <= top and all(g.xreplace({symbol: sympy.Integer(tokens)}) for g in relevant)

    named = {abs(int(n)) + d for g in guards for n in g.atoms(sympy.Integer) for d in (-1, 0, 1)}
    suspects = sorted(n for n in {*range(64), *named, top, top + 1} if n > EXAMPLE_LENGTH)
    good, bad = EXAMPLE_LENGTH, next(n for n in suspects if not holds(n))
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    reason = "the model's code takes another path for longer sequences"
    doubtful = [n for n in range(1, EXAMPLE_LENGTH) if n < bounds.lower or not holds(n)]
    return Limit(good, reason) if good < 2**31 else None, doubtful


def _culprit(error: BaseException, root: nn.Module) -> str | None:
    """The innermost module that was running when the error was raised."""
    paths = {id(module): path for path, module in root.named_modules()}
    found, trace = None, error.__traceback__
    while trace is not None:
        found = paths.get(id(trace.tb_frame.f_locals.get("self")), found)
        trace = trace.tb_next
    return found and found.removeprefix("model").removeprefix(".")


def _read_mask_as_given(module: nn.Module) -> None:
    """Without a hint, torch's stacks compare the mask with a causal one, which cannot be traced."""
    forward = module.forward
    hint = "is_causal" if isinstance(module, nn.TransformerEncoder) else "tgt_is_causal"

    def hinted(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.arguments[hint] = bool(bound.arguments.get(hint))
        return forward(*bound.args, **bound.kwargs)

    module.forward = hinted


@contextlib.contextmanager
def _no_fast_path() -> Iterator[None]:
    """torch's fused transformer layers would hide their attention in one opaque operation."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence what tracing says about its own internals. A failure is raised, not logged."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        # A failed export prints the whole graph that it had traced so far.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous)
