"""Make a model ready for capture. All changes are made to a shadow, never to the user's model."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..capture import Decoder, call_plain, shadow
from ..errors import UnsupportedModelError
from ..report import Limit
from .recurrent import capture_recurrent_layers

LENGTH_SETTINGS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions",
    "block_size", "context_length",
)  # fmt: skip


@dataclass
class Adapted:
    name: str
    decoder: Decoder  # to capture
    original: Decoder  # to compare with
    cells: list[fx.GraphModule]
    limit: Limit | None
    context_length: int | None
    config: PreTrainedConfig
    generation_config: GenerationConfig


def as_decoder(model: nn.Module) -> Decoder:
    """A shadow of the model that computes just what the model does."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    return Decoder(shadow(model), call_plain if _pretrained(model) is None else _call)


def adapt(model: nn.Module) -> Adapted:
    decoder, original = as_decoder(model), as_decoder(model)
    inner = _pretrained(decoder.model)
    name = type(decoder.model if inner is None else inner).__name__
    _check_placement(decoder.model, name)
    config, settings = PreTrainedConfig(), GenerationConfig()
    if inner is not None:
        if inner.config.is_encoder_decoder:
            raise UnsupportedModelError(name, "forward", "it is an encoder-decoder, not a decoder")
        config = copy.deepcopy(inner.config)
        settings = getattr(inner, "generation_config", None) or settings

    for module in decoder.modules():
        _choose_traceable_kernels(module)
    limits = [limit for path, m in decoder.model.named_modules() for limit in _pin_rope(path, m)]
    return Adapted(
        name=name,
        decoder=decoder,
        original=original,
        cells=[] if inner is None else capture_recurrent_layers(decoder.model, name),
        limit=min(limits, key=lambda limit: limit.tokens, default=None),
        context_length=_context_length(decoder.model if inner is None else inner),
        config=config,
        generation_config=settings,
    )


def _pretrained(model: nn.Module) -> PreTrainedModel | None:
    """The transformers model, if ``model`` is one or is PEFT's wrapper of one."""
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    return model if isinstance(model, PreTrainedModel) else None


def _call(model: nn.Module, tokens: Tensor) -> Any:
    # Without a mask, transformers looks for packed sequences, which mixes positions.
    wanted = {"attention_mask": torch.ones_like(tokens), "use_cache": False, "return_dict": True}
    accepted = inspect.signature(model.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    return model(tokens, **{k: v for k, v in wanted.items() if takes_any or k in accepted})


def _check_placement(model: nn.Module, name: str) -> None:
    devices = {str(p.device) for p in model.parameters()}
    offloaded = any(
        getattr(getattr(m, "_hf_hook", None), "offload", False) for m in model.modules()
    )
    if len(devices) > 1 or offloaded or any(hasattr(p, "device_mesh") for p in model.parameters()):
        raise UnsupportedModelError(
            name,
            "device_map",
            "its weights are spread over devices or offloaded. Load it onto one device, or shard "
            "it with transform(model, mesh=mesh) or --tensor-parallel",
        )


def _choose_traceable_kernels(module: nn.Module) -> None:
    config = getattr(module, "config", None)
    if isinstance(config, PreTrainedConfig):
        if config._attn_implementation not in (None, "eager", "sdpa"):
            config._attn_implementation_internal = "eager"
        # The others sort the tokens by expert. route_experts takes care of this one's gather.
        config._experts_implementation_internal = "batched_mm"


def _pin_rope(path: str, module: nn.Module) -> list[Limit]:
    """Dynamic RoPE and LongRoPE change every position's rotation once a sequence is long enough.

    Keys in a cache cannot follow that. Keep the short frequencies, and stop where they end.
    """
    kinds = getattr(module, "rope_type", None)
    limits = []
    for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if not isinstance(kind, str) or not ("dynamic" in kind or kind == "longrope"):
            continue
        rope: Any = module
        settings = rope.config.rope_parameters[layer] if layer else rope.config.rope_parameters
        longrope = kind == "longrope"
        tokens = (
            settings["original_max_position_embeddings"] if longrope else rope.original_max_seq_len
        )
        what = "LongRoPE" if longrope else "dynamic RoPE"
        limits.append(Limit(tokens, f"the {what} of {path} changes its frequencies there"))
        prefix = f"{layer}_" if layer else ""
        # An earlier long sequence may have left the long frequencies behind.
        setattr(rope, f"{prefix}inv_freq", getattr(rope, f"{prefix}original_inv_freq").clone())
        rope.rope_type = {**rope.rope_type, layer: "default"} if layer else "default"
    return limits


def _context_length(model: nn.Module) -> int | None:
    config = getattr(model, "config", None)
    if isinstance(config, PreTrainedConfig):
        config = config.get_text_config(decoder=True)
    found = (getattr(holder, name, None) for holder in (config, model) for name in LENGTH_SETTINGS)
    return next((n for n in found if isinstance(n, int) and n > 0), None)
