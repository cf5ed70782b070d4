"""Along which dimensions of its operands an operation combines or moves elements.

    softmax(x, -1)      mixes the last dimension of x
    linear(x, W)        mixes the last dimension of x, and the last of W
    x + y               mixes none

Any other dimension goes into the result entry by entry. A *time dimension* is one whose size grows
with T, the number of tokens. An operation that mixes it makes one token's result depend on other
tokens.

A rule gives the mixed dimensions for each operand, under the operand's name in the ATen schema. An
operand that the rule leaves out counts as mixed in all dimensions. So a gap in a rule can get a
model refused, but never gives a wrong result.
"""

from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from sh_compile.ops.attention import attention, score_learned_keys
from sh_compile.ops.cross_attention import cross_attention
from sh_compile.ops.shifts import previous
from ..ir.nodes import (
    arguments,
    dtype,
    is_pointwise,
    is_tensor,
    named_dims,
    op,
    sizes,
    source,
    time_dims,
)

Dims = Iterable[int]
Rule = Callable[[Node], dict[str, Dims]]


def mixed_dims(node: Node) -> list[tuple[Node, set[int]]] | None:
    """Return the dimensions that a node mixes in each tensor operand, or None without a rule."""
    if is_pointwise(node) or op(node) == "getitem":
        return []
    # Our own nodes read earlier tokens, but a step gives them the state for that. So their time
    # dimension, which is the first of [tokens, heads, width], does not count as mixed.
    if node.target is previous:
        return []
    if node.target in (score_learned_keys, cross_attention):
        return [(source(node), {1, 2})]
    if node.target is attention:
        return [(source(node, i), {1, 2}) for i in range(len(node.args))]
    if getattr(node.target, "namespace", None) not in ("aten", "sh_compile"):
        return None
    if op(node) == "einsum":
        return _einsum(node)
    if (rule := RULES.get(op(node).removesuffix("_"))) is None:  # in place or not
        return None
    found = rule(node)
    return [
        (x, {dim % len(sizes(x)) for dim in found.get(name, range(len(sizes(x))))})
        for name, value in arguments(node).items()
        for x in (value if isinstance(value, list | tuple) else [value])
        if is_tensor(x) and sizes(x)
    ]


def mixes_time(node: Node) -> bool:
    """Return whether a node's rule says that it mixes time. Without a rule, return False."""
    return any(dim in time_dims(x) for x, dims in mixed_dims(node) or () for dim in dims)


def fills_under_mask(node: Node) -> bool:
    """Return whether an ``index_put`` is ``x[mask] = number`` or ``x[..., mask] = number``."""
    _, (*others, mask), value, accumulates = arguments(node).values()
    return not (any(others) or sizes(value) or accumulates) and dtype(mask) == torch.bool


def _fixed(**dims: Dims) -> Rule:
    """Return a rule that mixes the same dimensions, whatever the node's other arguments are."""
    return lambda node: dims


def _along_dim(**others: Dims) -> Rule:
    """Return a rule that mixes the dimensions of ``self`` that the argument ``dim`` names."""
    return lambda node: {"self": named_dims(node), **others}


def _einsum(node: Node) -> list[tuple[Node, set[int]]]:
    """An einsum mixes the dimensions whose letters are not in its result."""
    equation, operands, _ = arguments(node).values()
    terms, arrow, kept = equation.replace(" ", "").replace("...", ".").partition("->")
    # Without an arrow, the result has the ellipsis and the letters that occur once.
    kept = kept if arrow else "." + "".join(c for c in terms if terms.count(c) == 1)
    mixed = []
    for x, term in zip(operands, terms.split(","), strict=True):
        letters = term.replace(".", "." * (len(sizes(x)) - len(term) + 1))
        mixed.append((x, {dim for dim, letter in enumerate(letters) if letter not in kept}))
    return mixed


def _by_index(node: Node) -> dict[str, Dims]:
    """The rule of ``gather`` and ``scatter``.

    They pair up the entries of their operands from the start of each dimension, even if the sizes
    differ. So all operands must have time in the same dimension.
    """
    tensors = [x for x in node.all_input_nodes if is_tensor(x)]
    along = named_dims(node)
    index = arguments(node)["index"]
    if op(node) == "gather" and not time_dims(source(node)):  # only the index says where to read
        return {"index": set(range(len(sizes(index)))) - set(along)}
    is_aligned = all(time_dims(x) == time_dims(index) for x in tensors)
    return dict.fromkeys(("self", "index", "src"), along) if is_aligned else {}


def _indexed(node: Node) -> list[int]:
    """Return the dimensions that ``x[...]`` indexes with a tensor."""
    return [dim for dim, index in enumerate(arguments(node)["indices"]) if index is not None]


def _index_put(node: Node) -> dict[str, Dims]:
    if fills_under_mask(node):
        return {"self": [], "indices": []}
    return {"self": _indexed(node), "values": []}


def _attend_to_constants(node: Node) -> dict[str, Dims]:
    """The rule of an SDPA whose keys are not the tokens', such as a learned memory.

    With ``is_causal``, what a query sees would depend on its place in the step.
    """
    return {"query": [-2, -1] if arguments(node)["is_causal"] else [-1], "attn_mask": [-1]}


def _norm(node: Node) -> dict[str, Dims]:
    return {"input": range(-len(arguments(node)["normalized_shape"]), 0)}


def _pad(node: Node) -> dict[str, Dims]:
    """``pad`` lists two amounts for each dimension, from the last dimension backwards."""
    return {"self": [-1 - i // 2 for i, amount in enumerate(arguments(node)["pad"]) if amount]}


def _per_sample(node: Node) -> dict[str, Dims]:
    """The rule of convolutions and pooling, which keep only their batch dimension apart."""
    return dict.fromkeys(("self", "input"), range(1, len(sizes(source(node)))))


# Each entry of the result is made from the entry of the same place.
REARRANGING = (
    "expand", "permute", "transpose", "t", "unsqueeze", "squeeze", "stack", "view_as_real",
    "view_as_complex", "one_hot", "mT", "numpy_T", "movedim", "moveaxis", "swapaxes", "swapdims",
)  # fmt: skip
# These act along the dimensions that their argument `dim` or `dims` names, or else along all.
ALONG_DIM = (
    "slice", "select", "narrow", "split", "split_with_sizes", "unbind", "chunk", "flip", "roll",
    "sum", "mean", "prod", "var", "std", "var_mean", "amax", "amin", "max", "min", "argmax",
    "argmin", "any", "all", "logsumexp", "linalg_vector_norm", "norm", "softmax", "log_softmax",
    "topk", "sort", "argsort", "cumsum", "cumprod", "glu", "repeat_interleave", "tensor_split",
)  # fmt: skip
RULES: dict[str, Rule] = {
    **dict.fromkeys(REARRANGING, _fixed(self=[], tensors=[])),
    **dict.fromkeys(ALONG_DIM, _along_dim()),
    **dict.fromkeys(
        ("index_select", "slice_scatter", "select_scatter"), _along_dim(index=[], src=[])
    ),
    **dict.fromkeys(("gather", "scatter", "scatter_add"), _by_index),
    **dict.fromkeys(("matmul", "bmm", "mm"), _fixed(self=[-1], other=[-2], mat2=[-2])),
    **dict.fromkeys(("layer_norm", "native_layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
    **dict.fromkeys(
        ("conv1d", "convolution", "group_norm", "avg_pool1d", "max_pool1d"), _per_sample
    ),
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda n: {"tensors": named_dims(n, n)}),
    "index": lambda node: {"self": _indexed(node), "indices": []},
    "index_put": _index_put,
    "addmm": _fixed(self=[], mat1=[1], mat2=[0]),
    "baddbmm": _fixed(self=[], batch1=[2], batch2=[1]),
    "linear": _fixed(input=[-1], weight=[-1], bias=[]),
    "outer": _fixed(self=[], vec2=[]),
    "embedding": _fixed(indices=[]),
    "isin": _fixed(elements=[]),
    "scaled_dot_product_attention": _attend_to_constants,
    "expert_linear": _fixed(rows=[1], experts=[]),
    "recurrence": _fixed(x=[0, 2]),
    "ending_runs": _fixed(x=[1]),
    "best_keys": _fixed(ratings=[1, 2], counts=[1]),
}
