"""Capture a model's forward pass over one sequence, without its cache, as a functional ATen graph.

``torch.export`` does the tracing. This file turns its failures into refusals that name the model's
own line, refuses a forward pass that keeps state, and gives the passes a plain ``GraphModule``.
"""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_map

from ..errors import UnsupportedModelError
from ..passes import (
    EXAMPLE_LENGTH,
    VIEW_RULES,
    Facts,
    LazyGraphModule,
    Origin,
    ancestors,
    facts,
    set_facts,
    set_origin,
)
from ..report import Limit
from . import lines, patches
from .decoder import Decoder, device_of, module_name
from .lengths import traced_lengths
from .scratch import Assignment
from .tracing import ASKS_FOR_VALUES
from .values import refuse_questions

# These may return their operand or a copy of it. `normalize` has rules for them.
VIEW_OR_COPY = ("to", "type_as", "reshape", "contiguous", "dropout", "detach_")
FIXES_LENGTH = (
    "it loops over the tokens or fixes their number. Compute all positions at once, as with "
    "torch.arange(tokens), and keep their number out of range() and int()"
)
HASHES_LENGTH = (
    "it looks something up by the number of tokens, in a dictionary or a cached function, and a "
    "trace cannot tell what it finds there. Keep the one mask or table in an attribute instead"
)
WRITES = (
    "the forward pass changes this tensor. If it is a cache, switch that off, or attend to the "
    "keys and values that were just computed and store nothing"
)


def capture(
    decoder: Decoder,
    name: str,
    limits: Sequence[Limit] = (),
    length: int = EXAMPLE_LENGTH,
    is_fixed: bool = False,
) -> fx.GraphModule:
    """Return the graph ``forward(tokens [1, T]) -> logits``, traced on ``length`` tokens.

    The graph's facts say for which lengths it holds, within the ``limits`` that are known already.
    With ``is_fixed``, T is no symbol but ``length`` itself. ``name`` is the model's, for messages.
    """
    for module in decoder.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
            _read_mask_as_given(module)
    example = torch.arange(length, device=device_of(decoder))[None] % 2  # in any vocabulary
    program = _export(decoder, (example,), None if is_fixed else ({1: Dim.DYNAMIC},), name)
    gm = _to_graph_module(program, name)
    (tokens,) = gm.graph.find_nodes(op="placeholder")
    refuse_questions(gm, tokens)
    tokens.target = tokens.name = "tokens"
    output = gm.graph.output_node()
    output.args = (output.args[0][0],)  # type: ignore[index]
    gm.recompile()
    if is_fixed:
        return gm
    traced, facts(gm).unproved_lengths = traced_lengths(program, tokens.meta["val"].shape[1])
    facts(gm).branch = traced
    facts(gm).limit = min(filter(None, [traced, *limits]), key=lambda x: x.tokens, default=None)
    return gm


def capture_cell(cell: nn.Module, example: tuple[Any, ...], name: str) -> fx.GraphModule:
    """Capture a recurrent layer's step, ``(x [B, 1, W], *state) -> (y, *new state)``, for any B."""
    shapes = tree_map(lambda _: {0: Dim.DYNAMIC}, example)
    gm = _to_graph_module(_export(cell, example, shapes, name), name)
    refuse_questions(gm)
    return gm


def has_extreme_sizes(gm: fx.GraphModule) -> bool:
    """Return whether a graph takes the ``max`` or ``min`` of the length and something else."""
    return any(node.target in (torch.sym_max, torch.sym_min) for node in gm.graph.nodes)


def refuse_replaced_buffers(gm: fx.GraphModule, assigned: Collection[Assignment]) -> None:
    """Refuse a forward pass that reads a buffer and then stores another in its place.

    Such a buffer is state, such as a counter or a cache, and the graph would treat it as a
    constant.
    """
    replaced = {x.path for x in assigned if x.replaces_buffer}
    for node in ancestors([gm.graph.output_node()]):
        if node.op == "get_attr" and node.target in replaced:
            raise UnsupportedModelError(str(node.target), "setattr", WRITES)


def _export(module: nn.Module, args: tuple[Any, ...], shapes: Any, name: str) -> ExportedProgram:
    try:
        with (
            patches.tracing(),
            patches.noting_fixed_sizes() as fixing,
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            program = torch.export.export(module, args, dynamic_shapes=shapes)
            _refuse_writes(program)
            # Functionalizing takes twice as long as the export, and most models do not need it.
            return program if _is_functional(program) else program.run_decompositions({})
    except UnsupportedModelError:
        raise
    except Exception as error:
        reason = f"it cannot be traced ({lines.describe_failure(error)})"
        line = lines.of_error(error)
        if "specialized it to be a constant" in str(error):
            reason = FIXES_LENGTH
            line = next(iter(fixing), line)
        elif "unhashable type: non-nested SymInt" in str(error):
            reason = HASHES_LENGTH
        elif "data-dependent" in str(error):
            reason = ASKS_FOR_VALUES
        culprit = _culprit(error, module) or name
        raise UnsupportedModelError(culprit, "torch.export", reason, line) from error


def _refuse_writes(program: ExportedProgram) -> None:
    """Refuse a write in place to a weight, a buffer or an attribute, or to a view of one."""
    stored = {s.arg.name: s.target for s in program.graph_signature.input_specs if s.target}
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        alias = schema.arguments[0].alias_info if schema and schema.arguments else None
        if not alias or (path := stored.get(getattr(node.args[0], "name", ""))) is None:
            continue
        if (name := node.target.overloadpacket.__name__) in VIEW_OR_COPY:
            continue
        writes = alias.is_write and torch.Tag.inplace_view not in node.target.tags
        # A "lifted tensor" is a literal, which each call makes anew.
        if writes and not path.startswith("lifted_tensor"):
            raise UnsupportedModelError(module_name(path), name, WRITES, lines.of_node(node))
        stored[node.name] = path


def _is_functional(program: ExportedProgram) -> bool:
    """Return whether a program changes no tensor, and has only views that ``normalize`` knows."""

    def is_plain(target: Any) -> bool:
        if not isinstance(target, torch._ops.OpOverload):
            return not isinstance(target, torch._ops.HigherOrderOperator)
        if target.overloadpacket.__name__ in (*VIEW_OR_COPY, *VIEW_RULES):
            return True
        aliases = any(a.alias_info for a in target._schema.arguments)
        aliases |= torch.Tag.maybe_aliasing_or_mutating in target.tags
        return not target._schema.is_mutable and not (aliases and target._can_decompose())

    plain_weights = all(type(w) in (Tensor, nn.Parameter) for w in program.state_dict.values())
    return plain_weights and all(is_plain(node.target) for node in program.graph.nodes)


def _to_graph_module(program: ExportedProgram, name: str) -> fx.GraphModule:
    """Return the program's graph, with weights as attributes that share the model's memory."""
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            target = str(spec.target).removeprefix("model.")
            raise UnsupportedModelError(target, "copy_", WRITES)
    stored = {**program.state_dict, **program.constants}
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    graph = fx.Graph()
    attributes = {}
    new = dict[fx.Node, Any]()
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
        module = module_name(stack[-1]) if stack else ""
        new[node].meta = {"val": node.meta.get("val")}
        line = lines.of_node(node)
        set_origin(new[node], Origin(module, line=line))
        _check_static(new[node], module or name, line)
    gm = LazyGraphModule(attributes, graph)
    first = next(iter(graph.nodes)).meta["val"]
    set_facts(gm, Facts(name, first.device, first.fake_mode))
    return gm


def _is_input(node: fx.Node, specs: dict[str, Any]) -> bool:
    return node.op == "placeholder" and specs[node.name].kind == InputKind.USER_INPUT


def _check_static(node: fx.Node, module: str, line: str) -> None:
    """Refuse a subgraph, which ``torch.cond`` and its like store as an attribute."""
    operation = str(node.target)
    if node.op == "get_attr" and node.meta["val"] is None:
        raise UnsupportedModelError(module, operation, "it has control flow in its graph", line)


def _culprit(error: BaseException, root: nn.Module) -> str | None:
    """Return the innermost module that was running when the error was raised."""
    paths = {id(module): path for path, module in root.named_modules()}
    found = None
    trace = error.__traceback__
    while trace is not None:
        found = paths.get(id(trace.tb_frame.f_locals.get("self")), found)
        trace = trace.tb_next
    return found and module_name(found)


def _read_mask_as_given(module: nn.Module) -> None:
    """Keep torch's transformer stacks from testing whether their mask is causal.

    That test reads the mask's values, and cannot be traced. ``is_causal=False`` skips it, and the
    mask is still applied.
    """
    forward = module.forward
    hint = "is_causal" if isinstance(module, nn.TransformerEncoder) else "tgt_is_causal"

    def hinted(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.arguments[hint] = bool(bound.arguments.get(hint))
        return forward(*bound.args, **bound.kwargs)

    module.forward = hinted
