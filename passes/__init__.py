"""The graph passes, in a folder for each stage. Start at ``pipeline``, which puts them in order."""

from . import pipeline
from .analysis.absences import Absence, always_holds
from .analysis.blocks import fuses_every_site, projection_weights, unsure_inputs, worth_compiling
from .analysis.boundaries import find_cuts
from .analysis.checkpoints import checkpoint_bits, holds_integers
from .analysis.describe_sites import describe_lowerings, describe_sites
from .analysis.embeddings import simhash_embeddings
from .analysis.equality import compute_the_same
from .analysis.find_cache_spec import find_cache_spec
from .analysis.kernels import KERNEL_NAMES
from .analysis.lengths import holds_up_to
from .analysis.outliers import find_outliers
from .analysis.projections import has_experts, whole_projections
from .analysis.retrieval_heads import MeasuredHead, RetrievalHeads, choose_heads, measure_heads
from .analysis.sketches import compute_alike, overwritten
from .analysis.values_at import compute_the_same_at
from .canonicalize.row_kinds import NoRuleError
from .canonicalize.verify_rows import verify_rows
from .canonicalize.views import VIEW_RULES
from .ir.graphs import ancestors, attribute, descendants, find, module_path, refusal
from .ir.lazy import LazyGraphModule, defer_code
from .ir.meta import (
    LONGEST,
    Block,
    Facts,
    ModuleBoundaries,
    Origin,
    Shape,
    facts,
    set_facts,
    set_origin,
)
from .ir.nodes import EXAMPLE_LENGTH, is_selected, op, source, time_dims
from .ir.show import show_graph, watch_passes
from .ir.steps import example_extras, first_step, whole_sequence
from .shard.cut_weights import Cut, Reader, read_from_memory
from .shard.shard_blocks import ALL_REDUCE, Rank
from .weights.quantize_weights import Recipe
