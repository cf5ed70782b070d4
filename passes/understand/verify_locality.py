"""The static verifier: outside the attention sites, each token must be computed on its own.

That is what allows a step to run on new tokens alone, and on the tokens of all rows packed into one
sequence. An operation that is not known to leave the time dimension alone is refused.
"""

import math

import torch
from torch import fx
from torch.fx import Node

from ..analysis.positions import counts_positions, sums_over_time
from ..ir import graphs, nodes
from ..ir.graphs import refusal
from ..ir.nodes import TOKENS, Size, arguments, measure, named_dims, op, sizes, source, time_dims

MIXES = "it mixes positions outside attention, which a cache of keys and values cannot reproduce"

# These never combine elements along a dimension that their result still has.
HARMLESS = frozenset({
    "attention", "recurrence", "expert_linear", "getitem", "expand", "permute", "transpose", "t",
    "unsqueeze", "squeeze", "stack", "view_as_real", "view_as_complex", "one_hot", "linear",
    "matmul", "bmm", "mm", "addmm", "einsum", "outer", "embedding", "isin",
    "scaled_dot_product_attention",
})  # fmt: skip
# These act along the dimensions that their argument `dim` or `dims` names, or else along all.
ALONG_DIM = frozenset({
    "slice", "select", "narrow", "split", "split_with_sizes", "unbind", "chunk", "cat", "flip",
    "roll", "slice_scatter", "select_scatter", "gather", "scatter", "scatter_add", "index_select",
    "sum", "mean", "prod", "var", "std", "var_mean", "amax", "amin", "max", "min", "argmax",
    "argmin", "any", "all", "logsumexp", "linalg_vector_norm", "norm", "softmax", "log_softmax",
    "topk", "sort", "argsort", "cumsum", "cumprod", "glu", "repeat_interleave",
})  # fmt: skip
SHAPED_BY_LENGTH = frozenset({"reshape", "expand", "full", "repeat"})


def verify_locality(gm: fx.GraphModule) -> fx.GraphModule:
    # Where a dimension holds several entries for each token, how many of them are adjacent.
    # None if they are all the same, so that any arrangement will do.
    runs: dict[Node, int | None] = {graphs.placeholder(gm, "tokens"): 1}
    for node in gm.graph.nodes:
        if node.op != "call_function" or nodes.is_size(node):
            continue
        inputs = [n for n in node.all_input_nodes if n in runs]
        takes_length = any(_is_length(n) for n in node.all_input_nodes)
        if not inputs and not takes_length:
            continue
        size = _time_size(node)
        if takes_length and op(node) not in SHAPED_BY_LENGTH and not counts_positions(node):
            raise refusal(node, MIXES if inputs else "it depends on the length of the sequence")
        if op(node) == "full" and _is_length(node.args[1]):
            raise refusal(node, "it depends on the length of the sequence")
        run = _follow(node, inputs, runs, size) if inputs else _start(node)
        runs[node] = 1 if size == TOKENS else run
    return gm


def _is_length(node: object) -> bool:
    """Whether this is a Python number computed from the number of tokens."""
    symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
    return isinstance(node, Node) and isinstance(node.meta.get("val"), symbolic)


def _time_size(node: Node) -> Size:
    val = node.meta["val"]
    found = set()
    for tensor in val if isinstance(val, tuple | list) else [val]:
        timed = [s for s in map(measure, getattr(tensor, "shape", ())) if s.per_token]
        if len(timed) != 1 or timed[0].fixed:
            raise refusal(node, MIXES)
        found.add(timed[0])
    if len(found) != 1:
        raise refusal(node, MIXES)
    return found.pop()


def _start(node: Node) -> int | None:
    if op(node) == "repeat":
        dim = time_dims(node)[0] - len(sizes(node))
        return sizes(source(node))[dim].fixed if -dim <= len(sizes(source(node))) else None
    return None


def _follow(node: Node, inputs: list[Node], runs: dict[Node, int | None], size: Size) -> int | None:
    known = {run for n in inputs if (run := runs[n]) is not None}
    if len(known) > 1:
        raise refusal(node, MIXES)
    run, name, first = min(known, default=None), op(node), inputs[0]
    if name == "reshape":
        return None if run is None else _after_reshape(node, run, size)
    if name == "repeat":
        return run
    if name == "repeat_interleave" and isinstance(repeats := arguments(node)["repeats"], int):
        if named_dims(node, first) == time_dims(first):
            return run and run * repeats
    if any(_time_size(n) != size for n in inputs):
        raise refusal(node, MIXES)
    if not (nodes.is_pointwise(node) or name in HARMLESS or sums_over_time(node)):
        if any(dim in time_dims(x) for x, dims in _dims_acted_on(node) for dim in dims):
            raise refusal(node, MIXES)
    return run


def _after_reshape(node: Node, run: int, size: Size) -> int:
    def behind(x: Node) -> int:
        return math.prod(s.fixed for s in sizes(x)[time_dims(x)[0] + 1 :])

    run, rest = divmod(run * behind(source(node)), behind(node))
    if rest or not run or size.per_token % run:
        raise refusal(node, MIXES)
    return run


def _dims_acted_on(node: Node) -> list[tuple[Node, list[int]]]:
    """The tensors in which an operation combines or moves elements, and along which dimensions."""
    name = op(node)
    if not str(node.target).startswith("aten."):
        raise refusal(node, "it is not known to treat each position on its own")
    named = arguments(node)
    if name == "cat":
        return [(x, named_dims(node, node)) for x in named["tensors"]]
    x = next(n for n in node.all_input_nodes if nodes.is_tensor(n))
    rank = len(sizes(x))
    if name == "gather" and not time_dims(x):  # a table: only the index may say where to read
        return [(named["index"], [d for d in range(rank) if d != named["dim"] % rank])]
    if name in ALONG_DIM:
        return [(x, named_dims(node, x))]
    if name in ("index", "index_put"):
        return [(x, [d for d, index in enumerate(named["indices"]) if index is not None])]
    if name in ("layer_norm", "native_layer_norm", "rms_norm"):
        return [(x, list(range(rank - len(named["normalized_shape"]), rank)))]
    if name in ("pad", "constant_pad_nd"):
        pads = named["pad"]
        return [(x, [rank - 1 - i // 2 for i, amount in enumerate(pads) if amount])]
    if name in ("conv1d", "convolution", "group_norm", "avg_pool1d", "max_pool1d"):
        return [(x, list(range(1, rank)))]
    raise refusal(node, "it is not known to treat each position on its own")
