"""The graph passes. ``pipeline`` lists them in order; each file states its rule first."""

from .arrange_products import arrange_products, projection_weights
from .describe_sites import describe_sites
from .fuse_norms import fuse_norms
from .graphs import clone, find, finish, retarget
from .insert_cache import find_needs
from .isolate_sites import isolate_sites
from .join_projections import join_projections
from .lower_nodes import lower_nodes
from .pipeline import add_cache, make_step, understand
from .show_graph import show_graph
from .split_blocks import Shape, split_blocks, trace_shapes
from .update_in_place import update_in_place
from .verify_numerics import TOLERANCES, logit_error, verify_numerics

__all__ = [
    "TOLERANCES",
    "Shape",
    "add_cache",
    "arrange_products",
    "clone",
    "describe_sites",
    "find",
    "find_needs",
    "finish",
    "fuse_norms",
    "isolate_sites",
    "join_projections",
    "logit_error",
    "lower_nodes",
    "make_step",
    "projection_weights",
    "retarget",
    "show_graph",
    "split_blocks",
    "trace_shapes",
    "understand",
    "update_in_place",
    "verify_numerics",
]
