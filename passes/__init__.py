"""The graph passes. ``pipeline`` lists them in order; each file states its rule first."""

from .arrange_products import arrange_products, projection_weights
from .cut_weights import cut_weights, read_from_memory
from .describe_sites import describe_sites
from .fuse_norms import fuse_norms
from .fuse_rotations import fuse_rotations
from .graphs import attribute, clone, find, finish, reachable, retarget
from .insert_cache import find_needs
from .isolate_sites import isolate_sites
from .join_projections import join_projections
from .lower_nodes import lower_nodes
from .pipeline import add_cache, make_step, understand
from .put_tokens_first import put_tokens_first
from .shard_blocks import ALL_REDUCE, Rank, shard_blocks, whole_projections
from .show_graph import show_graph
from .split_blocks import Shape, split_blocks, trace_shapes
from .steps import whole_sequence
from .transpose_weights import transpose_weights
from .update_in_place import update_in_place
from .verify_numerics import TOLERANCES, logit_error, verify_numerics

__all__ = [
    "ALL_REDUCE",
    "TOLERANCES",
    "Rank",
    "Shape",
    "add_cache",
    "arrange_products",
    "attribute",
    "clone",
    "cut_weights",
    "describe_sites",
    "find",
    "find_needs",
    "finish",
    "fuse_norms",
    "fuse_rotations",
    "isolate_sites",
    "join_projections",
    "logit_error",
    "lower_nodes",
    "make_step",
    "projection_weights",
    "put_tokens_first",
    "reachable",
    "read_from_memory",
    "retarget",
    "shard_blocks",
    "show_graph",
    "split_blocks",
    "trace_shapes",
    "transpose_weights",
    "understand",
    "update_in_place",
    "verify_numerics",
    "whole_projections",
    "whole_sequence",
]
