"""Reading how a subgraph's outputs nest, which a manifest holds as a spec of torch's pytree."""

import json
from typing import Any

from torch.utils import _pytree as pytree

CONTAINERS = ("builtins.dict", "builtins.list", "builtins.tuple", "collections.OrderedDict")


def load_nesting(text: str) -> pytree.TreeSpec:
    """Read a spec of plain containers and transformers' outputs.

    torch would also import any module that a spec names for a ``defaultdict`` or an enumeration.
    """
    try:
        _, root = json.loads(text)
        _check(root)
        return pytree.treespec_loads(text)
    except (ValueError, LookupError, TypeError, AttributeError, NotImplementedError) as error:
        raise ValueError(f"the manifest's results of a subgraph are not valid: {error}") from error


def _check(node: dict[str, Any]) -> None:
    kind = node["type"]
    if kind is None:  # a leaf
        return
    if kind not in CONTAINERS and not kind.startswith("transformers."):
        raise ValueError(f"{kind} is not a plain container")
    keys = json.loads(node["context"]) or []
    if not isinstance(keys, list) or not all(isinstance(key, str | int) for key in keys):
        raise ValueError(f"the keys of a {kind} are not plain")
    for child in node["children_spec"]:
        _check(child)
