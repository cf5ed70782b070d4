"""Write each operation in one way, so that later passes have fewer forms to know.

    x.contiguous().view(s)                      x.reshape(s)
    x[-T:], of T rows                           x
    x[-T:] = y, of T rows                       y
    x[mask] = 0                                 where(mask, 0, x)
    mask == 0                                   logical_not(mask)
    ones_like(tokens)                     ->    full([1, T], 1)
    e = exp(s - s.amax(-1)); e / e.sum(-1)      softmax(s, -1)
    baddbmm(bias, q, k, alpha=a)                bmm(q, k) * a + bias

T is the number of tokens, and a *time dimension* is one whose size grows with T. Each function in
``RULES`` takes a node, and returns its replacement, or None to leave it as it is.
"""

import itertools
import sys
from collections.abc import Callable

import sympy
import torch
from torch import fx
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..analysis.lengths import holds_up_to
from ..analysis.mixing import fills_under_mask
from ..ir import Emitter, before, facts, graphs, nodes
from ..ir.nodes import (
    EMPTY,
    UNIT,
    Size,
    arguments,
    aten,
    dtype,
    is_selected,
    measure,
    named_dims,
    op,
    sizes,
    source,
    time_dims,
)
from .views import VIEW_RULES

COPIES = ("clone", "alias", "detach", "detach_", "contiguous", "lift_fresh_copy")
FILLS = {"ones": 1, "zeros": 0, "empty": 0, "full": None}  # the value, or None if it is an argument


def normalize(gm: fx.GraphModule) -> fx.GraphModule:
    _refuse_uneven_sizes(graphs.finish(gm))
    _refuse_counts_of_selected(gm)
    # One node reads T from the input. Every other size is then computed from that node.
    first = next(iter(gm.graph.nodes))
    with before(gm, next(n for n in gm.graph.nodes if n.op != "placeholder")) as emit:
        length = emit(aten.sym_size.int, first, time_dims(first)[0])
    for node in list(gm.graph.nodes):
        if node.op != "call_function" or node is length:
            continue
        with before(gm, node) as emit:
            if (simpler := _simplify(emit, node)) is not None:
                _replace(node, simpler)
    return graphs.finish(gm)


def _refuse_uneven_sizes(gm: fx.GraphModule) -> None:
    """Refuse sizes such as ``min(T, 50)``. The passes take every size to be linear in T."""
    longest = facts(gm).longest
    for node in gm.graph.nodes:
        shapes = (getattr(val, "shape", ()) for val in tree_leaves(node.meta.get("val")))
        for size in itertools.chain(*shapes):
            if isinstance(size, torch.SymInt) and not (expr := size.node.expr).is_polynomial():
                line = measure(size)
                even = sympy.Eq(expr, line.per_token * sum(expr.free_symbols) + line.fixed)
                if holds_up_to(even, nodes.EXAMPLE_LENGTH, longest) < longest:
                    raise graphs.refusal(node, _why_uneven(node, expr, line))


def _why_uneven(node: Node, size: sympy.Expr, line: Size) -> str:
    if not line.per_token or type(size).__name__ != "Min":
        return "a size does not grow evenly with the number of tokens"
    if op(node) == "topk":
        return "it takes a top-k along the tokens, other than through transformers' indexer helpers"
    return "it cuts longer sequences short"


def _refuse_counts_of_selected(gm: fx.GraphModule) -> None:
    """Refuse a size that depends on the data, as ``len(x[mask])``, except in a reshape.

    ``route_selections`` will give ``x[mask]`` an entry for every token. Any other use of its length
    would then get the wrong number.
    """
    for count in (n for n in gm.graph.nodes if nodes.is_size(n) and is_selected(n)):
        for user in (n for n in count.users if not nodes.is_size(n)):
            if op(count) == "item" and op(user) == "split_with_sizes":  # for unsort_experts
                continue
            if op(user) not in ("view", "reshape", "expand") or not is_selected(source(user)):
                raise graphs.refusal(user, "it computes with a number that depends on the tokens")


def _replace(node: Node, new: Node | int) -> None:
    for user in list(node.users):
        given = user.args, user.kwargs
        user.args, user.kwargs = fx.map_arg(given, lambda n: new if n is node else n)
    node.graph.erase_node(node)


def _simplify(emit: Emitter, node: Node) -> Node | int | None:
    name = op(node)
    if name == "sym_size" and _is_linear(node.meta["val"]):
        # Computed from T, the size no longer keeps a tensor alive that is otherwise unused.
        return emit.size(measure(node.meta["val"]))
    if name.removeprefix("new_").removesuffix("_like") in FILLS:
        return _fill(emit, node)
    rule = RULES.get(name)
    return None if rule is None else rule(emit, node)


def _is_linear(size: int | torch.SymInt) -> bool:
    if isinstance(size, int) or size.node.expr.is_number:
        return True
    return bool(size.node.expr.is_polynomial()) and sympy.total_degree(size.node.expr) <= 1


def _fill(emit: Emitter, node: Node) -> Node:
    value = FILLS[op(node).removeprefix("new_").removesuffix("_like")]
    return _full(emit, node, arguments(node)["fill_value"] if value is None else value)


def _full(emit: Emitter, node: Node, value: object) -> Node:
    val = node.meta["val"]
    shape = [emit.size(size) for size in sizes(node)]
    return emit.shaped(val, aten.full.default, shape, value, dtype=val.dtype, device=val.device)


def _dropout(emit: Emitter, node: Node) -> Node | None:
    named = arguments(node)
    return None if named["train"] and named["p"] else source(node)


def _cast(emit: Emitter, node: Node) -> Node:
    val = node.meta["val"]
    x = source(node)
    if val.device != x.meta["val"].device:
        return emit.shaped(val, aten._to_copy.default, x, dtype=val.dtype, device=val.device)
    return emit.cast(x, val.dtype)


def _view(emit: Emitter, node: Node) -> Node | None:
    if not isinstance(node.args[1], list | tuple):  # reinterprets the bytes
        return None
    # Unlike view, reshape does not care how rewriting has changed the strides.
    return emit.shaped(node.meta["val"], aten.reshape.default, *node.args)


def _squeeze(emit: Emitter, node: Node) -> Node | None:
    """Make a squeeze that names time a reshape. In a step of one token it would remove time."""
    takes_time = set(named_dims(node)) & set(time_dims(source(node)))
    if not takes_time:
        return None
    shape = [emit.size(size) for size in sizes(node)]
    return emit.shaped(node.meta["val"], aten.reshape.default, source(node), shape)


def _takes_all(node: Node) -> bool:
    """Return whether a ``slice`` or ``slice_scatter`` covers its whole dimension at any length."""
    named = arguments(node)
    start = named["start"]
    end = named["end"]
    whole = sizes(source(node))[named["dim"]]

    def reaches(bound: Node | int, sign: int) -> bool:
        """Return whether ``sign * bound`` is at least the dimension's size, at every length."""
        # x[:100] is no identity along time, though it looks like one at the example's length.
        per_token, fixed = (sign * n for n in nodes.as_size(bound))
        return fixed >= sys.maxsize or (per_token >= whole.per_token and fixed >= whole.fixed)

    from_first = start in (None, 0) or reaches(start, -1)
    return from_first and named["step"] == 1 and (end is None or reaches(end, 1))


def _slice(emit: Emitter, node: Node) -> Node | None:
    return source(node) if _takes_all(node) else None


def _slice_scatter(emit: Emitter, node: Node) -> Node | None:
    return _broadcast(emit, source(node, 1), node) if _takes_all(node) else None


def _concat(emit: Emitter, node: Node) -> Node:
    return emit.shaped(node.meta["val"], aten.cat.default, *node.args, **node.kwargs)


def _copy(emit: Emitter, node: Node) -> Node:
    """Make ``destination.copy_(x)`` a broadcast, which needs only a shape and a type."""
    return _broadcast(emit, source(node, 1), node)


def _broadcast(emit: Emitter, x: Node, like: Node) -> Node:
    x = emit.cast(x, dtype(like))
    if sizes(x) != sizes(like):
        x = emit(aten.expand.default, x, [emit.size(size) for size in sizes(like)])
    return x


def _filled(emit: Emitter, node: Node) -> Node:
    return _copy(emit, node) if nodes.is_tensor(node.args[1]) else _full(emit, node, node.args[1])


def _select_scatter(emit: Emitter, node: Node) -> Node | None:
    """Make a ``select_scatter`` along time a ``slice_scatter`` of one entry."""
    x, part, dim, index = arguments(node).values()
    if (dim := dim % len(sizes(x))) not in time_dims(x) or not isinstance(index, int) or index < 0:
        return None
    part = emit(aten.unsqueeze.default, part, dim)
    return emit.shaped(node.meta["val"], aten.slice_scatter.default, x, part, dim, index, index + 1)


def _index_put(emit: Emitter, node: Node) -> Node | None:
    """Make ``x[mask] = number`` a ``where``. Simplify a write to no entry, or to the only one."""
    x, [index, *others], value, accumulates = arguments(node).values()
    if index and not others and dtype(index) != torch.bool:
        if sizes(index) == [EMPTY]:
            return x
        if sizes(index) == sizes(x)[:1] == [UNIT] and not accumulates:
            return _broadcast(emit, value, node)
    if not fills_under_mask(node):
        return None
    *skipped, mask = arguments(node)["indices"]
    for _ in sizes(x)[len(skipped) + len(sizes(mask)) :]:
        mask = emit(aten.unsqueeze.default, mask, -1)
    return emit.shaped(node.meta["val"], aten.where.self, mask, emit.cast(value, dtype(x)), x)


def _eq(emit: Emitter, node: Node) -> Node | None:
    if dtype(source(node)) != torch.bool or node.args[1] != 0:
        return None
    return emit.shaped(node.meta["val"], aten.logical_not.default, source(node))


def _baddbmm(emit: Emitter, node: Node) -> Node:
    named = arguments(node)
    product = emit(aten.bmm.default, named["batch1"], named["batch2"])
    product = emit(aten.mul.Tensor, product, named["alpha"])
    if named["beta"] == 0:
        return product
    return emit(aten.add.Tensor, product, emit(aten.mul.Tensor, named["self"], named["beta"]))


def _reduction(node: object, names: tuple[str, ...], of: object) -> int | None:
    """If ``node`` is one of these reductions of ``of`` with ``keepdim``, return its dimension."""
    if op(node) == "getitem" and isinstance(node, Node) and node.args[1] == 0:
        node = source(node)
    if not isinstance(node, Node) or op(node) not in names or node.args[0] is not of:
        return None
    dims = named_dims(node)
    return dims[0] if len(dims) == 1 and arguments(node).get("keepdim") else None


def _softmax_of(emit: Emitter, like: Node, x: Node, dim: int) -> Node:
    """Add ``softmax(x, dim)``, with the dtype of the node ``like`` that it replaces."""
    dim %= len(sizes(x))
    if op(x) == "sub" and _reduction(x.args[1], ("max", "amax"), x.args[0]) == dim:
        x = source(x)  # a shift that softmax ignores
    cast = [] if dtype(x) == dtype(like) else [dtype(like)]
    return emit.shaped(like.meta["val"], aten.softmax.int, x, dim, *cast)


def _softmax(emit: Emitter, node: Node) -> Node:
    return _softmax_of(emit, node, source(node), arguments(node)["dim"])


def _div(emit: Emitter, node: Node) -> Node | None:
    """Find ``exp(x) / exp(x).sum()``."""
    top, bottom = node.args[:2]
    if op(top) == "exp" and (dim := _reduction(bottom, ("sum",), top)) is not None:
        return _softmax_of(emit, node, source(source(node)), dim)
    return None


def _exp(emit: Emitter, node: Node) -> Node | None:
    """Find ``exp(log_softmax(x))`` and ``exp(x - logsumexp(x))``."""
    x = source(node)
    if op(x) == "log_softmax":
        return _softmax_of(emit, node, source(x), arguments(x)["dim"])
    if op(x) == "sub" and nodes.is_tensor(x.args[0]):
        dim = _reduction(x.args[1], ("logsumexp",), x.args[0])
        return None if dim is None else _softmax_of(emit, node, source(x), dim)
    return None


RULES: dict[str, Callable[[Emitter, Node], Node | None]] = {
    **VIEW_RULES,
    **dict.fromkeys(COPIES, lambda emit, node: source(node)),
    **dict.fromkeys(("_to_copy", "to", "type_as"), _cast),
    **dict.fromkeys(("view", "_unsafe_view"), _view),
    **dict.fromkeys(("softmax", "_softmax", "_safe_softmax"), _softmax),
    **dict.fromkeys(("concat", "concatenate"), _concat),
    "dropout": _dropout,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "squeeze": _squeeze,
    "copy": _copy,
    "fill": _filled,
    "select_scatter": _select_scatter,
    "index_put": _index_put,
    "eq": _eq,
    "baddbmm": _baddbmm,
    "div": _div,
    "exp": _exp,
}
