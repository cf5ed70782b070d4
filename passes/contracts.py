"""What each stage of ``pipeline.py`` promises the next. Each check returns the graph.

A broken contract is a fault in a pass, so it raises ``AssertionError``. A model that cannot be
rewritten is refused before that, with ``UnsupportedModelError``.

A *site* is one attention operation in the graph, usually one for each layer. A *step graph* runs on
a few new tokens of each row of a batch.
"""

from collections.abc import Sequence

from torch import fx

from sh_compile.layout import FEATURES, Layout, Role, StateTensor, StepInputs
from sh_compile.ops.attention import attention
from sh_compile.ops.recurrence import RECURRENCE
from .ir import facts, graphs, steps
from .ir.nodes import TOKENS, site_form, sizes, source
from .lower.lower_nodes import LOWERINGS, BackEnd


def canonical(gm: fx.GraphModule) -> fx.GraphModule:
    """Check a graph of one whole sequence, whose attention sites are ``attention`` nodes."""
    calls = (node for node in gm.graph.nodes if node.op == "call_function")
    _require(all("val" in node.meta for node in calls), "every node's shape is known")
    sites = graphs.find(gm, attention)
    logits = source(gm.graph.output_node())
    _require(sites and all(site_form(site).causal for site in sites), "its sites are causal")
    operands = (sizes(source(site, i)) for site in sites for i in range(3))
    are_by_token = all(shape[:-2] == [TOKENS] for shape in operands)
    _require(are_by_token, "sites take [tokens, heads, width]")
    _require(sizes(logits)[:-1] == [TOKENS], "its logits are [tokens, vocabulary]")
    _require(facts(gm).vocab_size, "the size of the vocabulary is known")
    return gm


def step(gm: fx.GraphModule) -> fx.GraphModule:
    """Check a step graph that has no cache yet."""
    _require(not graphs.find(gm, RECURRENCE), "each recurrent layer has its state")
    return _with_state(gm, facts(gm).recurrent)


def cached(gm: fx.GraphModule, layout: Layout) -> fx.GraphModule:
    """Check a step graph with a cache."""
    _require(not graphs.find(gm, attention), "each site has a cache")
    return _with_state(gm, layout.tensors)


def lowered(gm: fx.GraphModule, back_end: BackEnd) -> fx.GraphModule:
    """Check that none of our own nodes is left that this back end must lower."""
    ours = (row.node for row in LOWERINGS if back_end in row.back_ends)
    _require(not any(graphs.find(gm, node) for node in ours), "each node has a lowering")
    return gm


def _with_state(gm: fx.GraphModule, state: Sequence[StateTensor]) -> fx.GraphModule:
    inputs = [node.target for node in gm.graph.find_nodes(op="placeholder")]
    _require(inputs == [*StepInputs._fields, *(t.name for t in state)], "it has a step's inputs")
    # A step only reads these. The separate graph that evicts is the one that writes them.
    left_to_eviction = Role.POSITIONS, Role.BIAS, Role.NOTE
    written = {t.name for t in state if t.role not in left_to_eviction}
    returned = set(steps.results(gm)[1]) - {FEATURES}
    _require(returned == written, "it returns all the state that a step writes")
    return gm


def _require(holds: object, clause: str) -> None:
    if not holds:
        raise AssertionError(f"a fault in sh_compile: a stage has not seen to it that {clause}")
