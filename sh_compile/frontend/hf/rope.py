"""Dynamic RoPE and LongRoPE change every position's rotation once a sequence is long enough.

Keys in a cache cannot follow that. So the short frequencies are kept, up to where they end.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...report import Limit


class _Switch(NamedTuple):
    path: str
    rope: Any
    layer: str | None  # the type of layer that it is for, if there are several
    kind: str

    def name(self, attribute: str) -> str:
        return f"{self.layer}_{attribute}" if self.layer else attribute


def _switches(model: nn.Module) -> Iterator[_Switch]:
    for path, module in model.named_modules():
        kinds = getattr(module, "rope_type", None)
        for layer, kind in list(kinds.items()) if isinstance(kinds, dict) else [(None, kinds)]:
            if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope"):
                yield _Switch(path, module, layer, kind)


def scratch_buffers(model: nn.Module) -> list[Tensor]:
    """Those that the model's own forward pass overwrites, which is no change to the model."""
    return [getattr(s.rope, s.name("inv_freq")) for s in _switches(model)]


def reset_rope(model: nn.Module) -> None:
    """An earlier long sequence may have left the long frequencies behind."""
    for s in _switches(model):
        setattr(s.rope, s.name("inv_freq"), getattr(s.rope, s.name("original_inv_freq")).clone())
        if s.kind != "longrope":
            setattr(s.rope, s.name("max_seq_len_cached"), s.rope.original_max_seq_len)


def pin_rope(model: nn.Module) -> list[Limit]:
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
