"""The static verifier for batches: a row's logits must not depend on the other rows.

    x - x.mean(0)                  is refused
    x[arange(len(x)), last]        passes, because each row picks itself

It reads a trace in which the symbolic size is the number of rows, so here ``time_dims`` gives the
dimension of the rows. Each tensor that has such a dimension gets a ``Kind`` (``row_kinds.py``). The
rules are those by which ``verify_locality`` judges the dimension of the tokens. ``picked_rows.py``
has more, for tokens that are selected or sorted for experts.

The trace keeps writes in place. A node ``overwritten(x, part)`` stands for ``x`` after a write to
``part``, which shares its memory.
"""

import torch
from torch import fx
from torch.fx import Node

from ..analysis.growing import growing_size, run_after_reshape
from ..analysis.mixing import mixed_dims, mixes_time
from ..analysis.sketches import overwritten
from ..ir import graphs
from ..ir.graphs import refusal
from ..ir.nodes import arguments, dtype, is_pointwise, is_tensor, named_dims, source, time_dims
from .picked_rows import PickedRows, summed_for_cuts
from .row_kinds import (
    BROADCASTS,
    COPIES,
    COUNTS,
    MIXES,
    RESHAPES,
    Kind,
    NoRuleError,
    Rows,
    name_of,
    per_row,
    takes_count,
    values_read,
)

FILLS = ("ones", "zeros", "empty", "full")
PICKS = ("select", "slice", "index", "index_select")
INDEXING = ("index", "index_select", "index_put", "index_add", "gather", "scatter", "scatter_add")


def verify_rows(gm: fx.GraphModule) -> None:
    """Refuse a model whose rows depend on their batch. Without a rule, raise ``NoRuleError``."""
    logits = source(gm.graph.output_node())
    if not time_dims(logits):  # the model answers for one row, and so has no batches
        return
    known = {graphs.placeholder(gm, "tokens"): Rows(Kind.OWN)}
    summed = summed_for_cuts(gm)
    picked = PickedRows(known, summed)
    cuts_tokens = any(name_of(node) == "split_with_sizes" for node in gm.graph.nodes)
    # The counts by which sorted tokens are cut reach the logits as sizes, and not through nodes.
    counted = [x for x in summed.values() if x is not None and cuts_tokens]
    for node in graphs.ancestors([logits, *counted]):
        if node.op != "call_function":
            continue
        if picked.concerns(node):
            picked.follow(node)
        elif (rows := _follow(node, known)) is not None:
            known[node] = rows
    if logits in picked.picked:
        raise refusal(logits, MIXES)


def _follow(node: Node, known: dict[Node, Rows]) -> Rows | None:
    """Return what a node holds along the rows, or None if it has no such dimension."""
    name = name_of(node)
    inputs = {x: known[x] for x in values_read(node) if x in known}
    kinds = {rows.kind for rows in inputs.values()}
    is_fill = name.removeprefix("new_").removesuffix("_like") in FILLS
    if takes_count(node) and not (name == "arange" and growing_size(node)):
        raise refusal(node, COUNTS)
    if is_fill or (kinds <= {Kind.ALIKE} and name in (*BROADCASTS, *RESHAPES, *PICKS)):
        return Rows(Kind.ALIKE) if time_dims(node) else None
    if not inputs:
        return Rows(Kind.NUMBERS) if name == "arange" and time_dims(node) else None
    if kinds & {Kind.NUMBERS, Kind.OFFSETS}:
        return _with_numbers(node, name, inputs)

    if node.target is overwritten and time_dims(node) and Kind.OWN in kinds:
        part = inputs.get(written := source(node, 1))
        if part is not None and part.kind is Kind.OWN and per_row(written) != per_row(node):
            return Rows(Kind.OWN, _run_of_overwritten(node, part))
    runs = {rows.run for rows in inputs.values() if rows.kind is Kind.OWN}
    if (size := growing_size(node)) is None or len(runs) > 1:
        raise refusal(node, MIXES)
    run: int | None = min(runs, default=1)
    if name in RESHAPES:
        if run and source(node) in inputs:
            run = run_after_reshape(node, run, size)
    elif name == "repeat_interleave" and named_dims(node) == time_dims(source(node)):
        run = run and run * size.per_token // per_row(source(node))
    elif _acts_along_rows(node, name):
        raise refusal(node, MIXES)
    if run is None:
        raise refusal(node, MIXES)
    return Rows(Kind.OWN, run) if runs else Rows(Kind.ALIKE)


def _run_of_overwritten(node: Node, part: Rows) -> int:
    """Return the run of a tensor that was written through a view with other dimensions."""
    written = source(node, 1)
    if part.run != per_row(written) or time_dims(written) != [0] or time_dims(node) != [0]:
        raise NoRuleError(node)
    return per_row(node)


def _with_numbers(node: Node, name: str, inputs: dict[Node, Rows]) -> Rows:
    """Follow an operation that reads the rows' numbers, or integers computed from them."""
    kinds = {x: rows.kind for x, rows in inputs.items()}
    if name == "index" and source(node) in inputs and growing_size(node):
        pickers = dict(enumerate(arguments(node)["indices"]))
        own = pickers.pop(time_dims(source(node))[0], None)
        others = {kinds[x] for x in (source(node), *pickers.values()) if x in kinds}
        if kinds.get(own) is Kind.NUMBERS and others <= {Kind.ALIKE, Kind.OWN}:
            return Rows(Kind.OWN if Kind.OWN in others else Kind.ALIKE)
    if name in INDEXING and kinds.get(source(node)) in (Kind.ALIKE, Kind.OWN):
        raise NoRuleError(node)
    if name not in INDEXING and is_tensor(node) and dtype(node) in (torch.int32, torch.int64):
        moved = name in ("unsqueeze", "slice", "expand", *COPIES, *RESHAPES) and growing_size(node)
        are_still_numbers = moved and set(kinds.values()) == {Kind.NUMBERS}
        return Rows(Kind.NUMBERS if are_still_numbers else Kind.OFFSETS)
    raise refusal(node, COUNTS)


def _acts_along_rows(node: Node, name: str) -> bool:
    """Return whether an operation combines or moves entries along the dimension of the rows."""
    if (
        node.target is overwritten
        or name in (*COPIES, *BROADCASTS, "masked_fill")
        or is_pointwise(node)
    ):
        return False
    if name == "slice":  # harmless if it takes all of them
        before, after = (x.meta["val"].shape[named_dims(node)[0]] for x in (source(node), node))
        if not set(named_dims(node)) & set(time_dims(source(node))):
            return False
        return str(before) != str(after)
    if name == "recurrence":
        return time_dims(source(node)) != [0]
    if name in ("scaled_dot_product_attention", "tril", "triu"):  # on the last two dimensions
        ends = (x for x in node.all_input_nodes if time_dims(x))
        return any(time_dims(x)[0] >= x.meta["val"].ndim - 2 for x in ends)
    if mixed_dims(node) is None:
        raise NoRuleError(node)
    return mixes_time(node)
