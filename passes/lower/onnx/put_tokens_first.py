"""Work on every tensor as [tokens, ...], as projections and attention take and give it.

    x [1, H, N, D] * cos [1, 1, N, D]     ->     back(x [N, H, D] * cos [N, 1, D])

The model's own reshapes and transposes then meet their inverses. A compiler does not need this, but
to an interpreter each is a kernel to call.
"""

import itertools
from typing import NamedTuple

from torch import Tensor, fx
from torch.fx import Node

from ...analysis.projections import as_projection, weighs_tokens
from ...ir import before, graphs
from ...ir.nodes import Size, arguments, is_pointwise, is_tensor, op, sizes, source, time_dims

SPLITS = ("split", "split_with_sizes")
ALONG_DIM = ("slice", "cat", *SPLITS)


class Form(NamedTuple):
    """Where a tensor has its tokens: [1, H, N, D] is ``Form(rank=4, time=2, units=1)``."""

    rank: int
    time: int  # the dimension of the tokens
    units: int  # leading dimensions of size 1, which are dropped

    @property
    def behind(self) -> int:
        """The number of dimensions after time. Counted from the end, they stay where they are."""
        return self.rank - self.time - 1


def tokens_first(x: Tensor, rank: int, time: int, units: int) -> Tensor:
    return x[(None,) * (rank - x.ndim)].movedim(time, units).flatten(0, units)


def tokens_back(x: Tensor, rank: int, time: int, units: int) -> Tensor:
    return x[(None,) * units].movedim(units, time)


def put_tokens_first(gm: fx.GraphModule) -> fx.GraphModule:
    moved: dict[tuple[Node, Form], Node] = {}
    for node in list(gm.graph.nodes):
        results = list(node.users) if op(node) in SPLITS else [node]
        if (form := _form(results[0])) is None or not _acts_behind_time(node, form):
            continue
        if op(node) in ALONG_DIM:
            named = arguments(node)
            named["dim"] = named["dim"] % form.rank - form.rank
            node.args = tuple(named.values())
            node.kwargs = {}
        for x in _operands(node, form):
            if (x, form) not in moved:
                with before(gm, node) as emit:
                    moved[x, form] = emit(tokens_first, x, *form)
            node.replace_input_with(x, moved[x, form])
        for result in results:
            with before(gm, result.next) as emit:
                back = emit.shaped(result.meta.pop("val"), tokens_back, result, *form)
            result.replace_all_uses_with(back, lambda user, back=back: user is not back)
            moved[back, form] = result
    return graphs.finish(gm)


def _form(node: Node) -> Form | None:
    """Return a node's form, or None unless it has one token dimension, which is not yet first."""
    times = time_dims(node)
    if len(times) != 1 or times == [0]:
        return None
    units = itertools.takewhile(Size(0, 1).__eq__, sizes(node))
    return Form(len(sizes(node)), times[0], len(list(units)))


def _acts_behind_time(node: Node, form: Form) -> bool:
    """Tell whether a node is pointwise, or works only along dimensions after the tokens'."""
    if not all("val" in x.meta for x in node.all_input_nodes):
        return False
    if op(node) in ALONG_DIM:
        return arguments(node)["dim"] % form.rank > form.time
    if op(node) in ("layer_norm", "rms_norm"):
        return len(arguments(node)["normalized_shape"]) <= form.behind
    return is_pointwise(node) or _is_matmul(node)


def _is_matmul(node: Node) -> bool:
    """Tell whether a node is a projection, or the matmul that ``fuse_rotations`` makes."""
    turns = op(node) == "matmul" and weighs_tokens(source(node), source(node, 1))
    return turns or op(node) == "rounded_linear" or as_projection(node) is not None


def _operands(node: Node, form: Form) -> list[Node]:
    """Return the inputs that reach as far as the time dimension."""
    inputs = [source(node)] if _is_matmul(node) else node.all_input_nodes
    return [x for x in inputs if is_tensor(x) and len(sizes(x)) > form.behind]
