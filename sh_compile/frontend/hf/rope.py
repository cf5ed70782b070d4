"""Dynamic RoPE and LongRoPE change every position's rotation once a sequence is long enough.

Keys that are in a cache already cannot follow that. So the frequencies for short sequences are
kept, and the length at which the model would switch becomes its position limit.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ...report import Limit
from .identity import is_from_transformers


class _Switch(NamedTuple):
    """One set of frequencies that a rotary embedding replaces for long sequences."""

    path: str
    rope: Any  # the module
    layer: str | None  # the type of layer that the frequencies are for, if there are several
    kind: str  # the config's `rope_type`

    def name(self, attribute: str) -> str:
        """Return the name under which the module keeps an attribute for this type of layer."""
        return f"{self.layer}_{attribute}" if self.layer else attribute


def _switches_as_transformers_does(module: nn.Module) -> bool:
    """Return whether transformers' code reads the module's ``rope_type``, and not the user's."""
    forward = inspect.getattr_static(type(module), "forward")
    while not is_from_transformers(forward) and hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    return is_from_transformers(forward)


def _switches(model: nn.Module) -> Iterator[_Switch]:
    for path, module in model.named_modules():
        yield from _own_switches(path, module)


def _own_switches(path: str, module: nn.Module) -> Iterator[_Switch]:
    kinds = vars(module).get("rope_type")
    if kinds is None or not _switches_as_transformers_does(module):
        return
    for layer, kind in list(kinds.items()) if isinstance(kinds, dict) else [(None, kinds)]:
        if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope"):
            yield _Switch(path, module, layer, kind)


def short_rope_attributes(module: nn.Module) -> dict[str, object]:
    """Return the attributes that a long sequence overwrites in this module, as they were before."""
    attributes = dict[str, object]()
    for s in _own_switches("", module):
        original = getattr(s.rope, s.name("original_inv_freq"))
        if s.kind == "longrope":
            attributes[s.name("inv_freq")] = original
            attributes[s.name("long_inv_freq")] = None
            continue
        shortest = s.rope.original_max_seq_len
        attributes[s.name("max_seq_len_cached")] = shortest
        if getattr(s.rope, s.name("max_seq_len_cached"), shortest) > shortest:
            attributes[s.name("inv_freq")] = original
    return attributes


def reset_rope(model: nn.Module) -> None:
    """Restore the short frequencies, which an earlier long sequence may have replaced."""
    for s in _switches(model):
        setattr(s.rope, s.name("inv_freq"), getattr(s.rope, s.name("original_inv_freq")).clone())
        if s.kind != "longrope":
            setattr(s.rope, s.name("max_seq_len_cached"), s.rope.original_max_seq_len)


def pin_rope(model: nn.Module) -> list[Limit]:
    """Keep each RoPE at its short frequencies, and return the lengths up to which that is right."""
    limits = []
    for path, rope, layer, kind in _switches(model):
        settings = rope.config.rope_parameters[layer] if layer else rope.config.rope_parameters
        if kind == "longrope":
            what = "LongRoPE"
            tokens = settings["original_max_position_embeddings"]
        else:
            what = "dynamic RoPE"
            tokens = rope.original_max_seq_len
        limits.append(Limit(tokens, f"the {what} of {path} changes its frequencies there"))
        rope.rope_type = {**rope.rope_type, layer: "default"} if layer else "default"
    return limits
