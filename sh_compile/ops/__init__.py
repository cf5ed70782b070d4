"""The nodes that the passes put into a graph, as pure tensor functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map


def as_node(name: str, body: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    """Register ``body`` as the custom operator ``sh_compile::name``, which tracing keeps whole.

    The shapes of its results come from ``fake``, or else from the body itself.
    """

    def dense(*args: Any, **kwargs: Any) -> Any:
        return tree_map(Tensor.contiguous, body(*args, **kwargs))

    schema = torch.library.infer_schema(body, mutates_args=())
    node = torch.library.custom_op(f"sh_compile::{name}", dense, mutates_args=(), schema=schema)
    node.register_fake(fake or dense)
    return getattr(torch.ops.sh_compile, name).default
