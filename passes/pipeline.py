"""The compiler's stages, each a list of passes in the order in which they run.

    canonicalize -> [shard] -> make_step -> [repack or quantize] -> [add_features]
        -> add_cache -> [widen] -> [use_kernels] -> lower_for_torch
        -> [split -> with_matmul_variant]
    or, after [widen]: lower_for_onnx -> [convert] -> tidy_onnx -> [per_channel]

A stage leaves the graph that it is given as it was. It returns another, which keeps the stage's
contract (``contracts.py``). The verifiers that read a sketch, and no graph, are run by the
frontend's ``Tracer``.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx

from sh_compile.layout import Layout, OptionalIO
from sh_compile.ops.matmul import MatmulVariant
from sh_compile.policies import Policy
from sh_compile.progress import ignore_progress
from . import contracts
from .analysis.activations import Activations, measure_activations
from .analysis.retrieval_heads import RetrievalHeads
from .cache.insert_cache import insert_cache
from .cache.track_importance import track_importance
from .canonicalize.absorb_latents import absorb_latents
from .canonicalize.bound_positions import bound_positions
from .canonicalize.carry_shifts import carry_shifts
from .canonicalize.lift_masks import lift_masks
from .canonicalize.match_attention import match_attention
from .canonicalize.match_cross_attention import match_cross_attention
from .canonicalize.match_indexers import match_indexers
from .canonicalize.normalize import normalize
from .canonicalize.route_experts import route_experts
from .canonicalize.route_selections import route_selections
from .canonicalize.unify_projections import unify_projections
from .canonicalize.unsort_experts import unsort_experts
from .canonicalize.verify_locality import verify_locality
from .canonicalize.widen_logits import widen_logits
from .ir.graphs import clone
from .ir.meta import Block, facts
from .ir.show import run
from .lower.lower_nodes import BackEnd, lower_nodes
from .lower.onnx.fuse_norms import fuse_norms
from .lower.onnx.fuse_rotations import fuse_rotations
from .lower.onnx.put_tokens_first import put_tokens_first
from .lower.onnx.separate_experts import separate_experts
from .lower.torch.apply_matmul_variant import apply_matmul_variant
from .lower.torch.fuse_attention import fuse_attention
from .lower.torch.fuse_quantization import fuse_quantization
from .lower.torch.split_blocks import split_blocks
from .lower.torch.update_in_place import update_in_place
from .shard.cut_weights import Reader, cut_weights
from .shard.shard_blocks import Rank, shard_blocks
from .step.add_optional_io import add_optional_io
from .step.expose_heads import expose_all_heads, expose_heads
from .step.isolate_sites import isolate_sites
from .step.lift_positions import lift_positions
from .step.pick_logits import pick_logits
from .step.scan_recurrent_layers import scan_recurrent_layers
from .weights.convert_type import convert_type
from .weights.join_projections import join_projections
from .weights.quantize_weights import Recipe, quantize_weights
from .weights.transpose_weights import transpose_weights

if TYPE_CHECKING:
    import onnx_ir as ir


def canonicalize(gm: fx.GraphModule) -> fx.GraphModule:
    """Bring a captured graph of one whole sequence to the form with ``attention`` nodes."""
    gm = run(normalize, clone(gm))
    gm = run(unsort_experts, gm)
    gm = run(route_selections, gm)
    gm = run(match_indexers, gm)
    gm = run(carry_shifts, gm)
    gm = run(match_cross_attention, gm)
    gm = run(match_attention, gm)
    gm = run(lift_masks, gm)
    gm = run(route_experts, gm)
    gm = run(widen_logits, gm)
    gm = run(verify_locality, gm)
    gm = run(bound_positions, gm)
    gm = run(absorb_latents, gm)
    gm = run(unify_projections, gm)
    return contracts.canonical(gm)


def canonicalize_cell(cell: fx.GraphModule) -> fx.GraphModule:
    """Normalize a cell: a recurrent layer's graph for one token of each row."""
    return run(unify_projections, run(normalize, clone(cell)))


def shard(gm: fx.GraphModule, rank: Rank, read: Reader) -> fx.GraphModule:
    """Return one rank's share of a canonical graph, with only the weights that it reads."""
    gm = run(shard_blocks, clone(gm), rank)
    gm = run(cut_weights, gm, read)
    return contracts.canonical(gm)


def shard_cell(cell: fx.GraphModule, read: Reader) -> fx.GraphModule:
    """Load a cell's weights. Every rank has the whole of a recurrent layer."""
    return run(cut_weights, clone(cell), read)


def make_step(gm: fx.GraphModule, cells: Sequence[fx.GraphModule] = ()) -> fx.GraphModule:
    """Turn a canonical graph into that of one step over a batch, which lacks only the cache."""
    gm = run(lift_positions, clone(gm))
    gm = run(scan_recurrent_layers, gm, cells)
    gm = run(pick_logits, gm)
    return contracts.step(gm)


def replay_sites(gm: fx.GraphModule, recordings: Sequence[Sequence[Tensor]]) -> fx.GraphModule:
    """Return a step graph's attention sites alone, on recorded inputs, for calibration."""
    return contracts.step(run(isolate_sites, clone(gm), recordings))


def repack(gm: fx.GraphModule) -> fx.GraphModule:
    """Return the graph with copies of those weights that are faster in another layout."""
    gm = run(transpose_weights, clone(gm))
    gm = run(join_projections, gm)
    return clone(gm)  # which holds only the weights that are still in use


def measure_layers(
    gm: fx.GraphModule, first_token: int | None, advance: Callable[[int, int], None]
) -> Activations:
    """Measure the inputs of a step graph's layers, as ``quantize`` will have joined them."""
    return measure_activations(run(join_projections, clone(gm), True), first_token, advance)


def quantize(
    gm: fx.GraphModule, recipe: Recipe, advance: Callable[[int, int], None] = ignore_progress
) -> fx.GraphModule:
    """Quantize a step graph's weights. Only one of them is copied in floats at a time."""
    gm = run(join_projections, clone(gm), True)
    gm = run(quantize_weights, gm, recipe, advance)
    return contracts.step(clone(gm))


def for_measuring_heads(gm: fx.GraphModule) -> fx.GraphModule:
    """Return a step graph that gives each site's queries and keys, in place of logits."""
    return run(expose_all_heads, clone(gm))


def add_features(gm: fx.GraphModule, heads: RetrievalHeads) -> fx.GraphModule:
    """Make a step graph also return what recall's index keeps, and what searches it."""
    return contracts.step(run(expose_heads, clone(gm), heads))


def add_cache(gm: fx.GraphModule, layout: Layout, policy: Policy) -> fx.GraphModule:
    """Give a step graph its cache. Both back ends start from the result."""
    gm = run(insert_cache, clone(gm), layout)
    gm = run(track_importance, gm, layout, policy)
    return contracts.cached(gm, layout)


def widen(
    gm: fx.GraphModule, optional_io: OptionalIO, hidden_apart: bool = False
) -> fx.GraphModule:
    """Return the embeddings step: a step graph that also has the optional inputs and outputs."""
    return run(add_optional_io, clone(gm), optional_io, hidden_apart)


def use_kernels(gm: fx.GraphModule, layout: Layout) -> fx.GraphModule:
    """Make a graph with a cache call the native kernels wherever they serve."""
    gm = run(fuse_attention, clone(gm), layout)
    back_end: BackEnd = "kernels" if facts(gm).device.type == "cpu" else "triton"
    gm = run(lower_nodes, gm, back_end)
    return contracts.lowered(gm, back_end)


def lower_for_torch(gm: fx.GraphModule) -> fx.GraphModule:
    """Lower a graph with a cache to one that torch can run as it is."""
    gm = clone(gm)
    if facts(gm).device.type == "cuda":
        gm = run(lower_nodes, gm, "cuda")
    gm = run(lower_nodes, gm, "torch")
    gm = run(update_in_place, gm)
    if facts(gm).device.type == "cpu":
        gm = run(fuse_quantization, gm)
    return contracts.lowered(gm, "torch")


def split(gm: fx.GraphModule, layout: Layout) -> fx.GraphModule:
    """Split a lowered graph into blocks, for a compiler to take one by one."""
    return gm if facts(gm).blocks else run(split_blocks, gm, layout)


def with_matmul_variant(block: Block, variant: MatmulVariant | None) -> fx.GraphModule:
    """Return a block's graph with the matmul variant for one kind of step."""
    if variant is None:
        return block.graph
    return run(apply_matmul_variant, clone(block.graph), block, variant)


def lower_for_onnx(gm: fx.GraphModule) -> fx.GraphModule:
    """Lower a graph with a cache for translation to ONNX, which copies the weights anyway."""
    gm = run(transpose_weights, clone(gm))
    gm = run(join_projections, gm, True)
    gm = run(separate_experts, gm)
    gm = run(lower_nodes, gm, "onnx")
    gm = run(fuse_norms, gm)
    gm = run(fuse_rotations, gm)
    gm = run(put_tokens_first, gm)
    return contracts.lowered(gm, "onnx")


def convert(gm: fx.GraphModule, old: torch.dtype, new: torch.dtype) -> fx.GraphModule:
    """Convert a graph with a cache, lowered or not, to another floating type."""
    return gm if old == new else run(convert_type, clone(gm), old, new)


def tidy_onnx(model: "ir.Model") -> "ir.Model":
    """Simplify an ONNX graph that was translated one operation at a time."""
    from onnx_ir.passes import Sequential, common  # an optional dependency

    from .lower.onnx import fold_weights, join_heads, loop_peepholes, peepholes

    tidy = Sequential(
        peepholes.Peepholes(
            fold_weights.convert_weight,
            fold_weights.join_weights,
            peepholes.merge_transposes,
            peepholes.transpose_as_reshape,
            peepholes.merge_reshapes,
            peepholes.transpose_last,
            peepholes.shorten_sort,
            peepholes.dequantize_at_once,
            in_loops=(
                loop_peepholes.expand_last,
                loop_peepholes.sum_as_matmul,
                loop_peepholes.restore_rows,
            ),
        ),
        common.CommonSubexpressionEliminationPass(),
        common.RemoveUnusedNodesPass(),
        join_heads.JoinHeads(),
        common.CommonSubexpressionEliminationPass(),
        common.RemoveUnusedNodesPass(),
        peepholes.ForgetShapes(),
    )
    shapes = [output.shape for output in model.graph.outputs]
    model = tidy(model).model
    for output, shape in zip(model.graph.outputs, shapes, strict=True):
        output.shape = shape  # one that was merged with an inner value has lost it
    return model


def per_channel(model: "ir.Model") -> "ir.Model":
    """Give a tidy ONNX graph plain integer matmuls in place of those with 8-bit blocks."""
    from onnx_ir.passes import Sequential, common

    from .lower.onnx.multiply_per_channel import MultiplyPerChannel
    from .lower.onnx.peepholes import Peepholes

    rewrite = Peepholes(MultiplyPerChannel(model.graph))
    return Sequential(rewrite, common.RemoveUnusedNodesPass())(model).model
