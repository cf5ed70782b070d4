"""The arguments of transformers' ``generate`` that a transformed model refuses, with reasons."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

ROLLS_BACK = (
    "it takes tokens back, and evicted ones cannot be restored. For drafts from the text, give "
    "prompt_lookup_num_tokens"
)
KNOWN_MODES = "only greedy search, sampling and beam search are known to be right"
NO_MULTIMODAL_ENCODER = (
    "it needs a vision-language model, or a folder that holds its encoders. The model's text "
    "decoder must be a module of its own, and use ids only to embed them"
)
REFUSED = {
    "output_attentions": "attention is over slots, which stop being positions after eviction",
    "output_hidden_states": "generate returns none: call the model itself",
    "labels": "generate computes no loss: call the model itself",
    "pixel_values": NO_MULTIMODAL_ENCODER,
    "flattened_patches": NO_MULTIMODAL_ENCODER,
    "input_features": NO_MULTIMODAL_ENCODER,
    "position_ids": "each row's positions follow from its real tokens",
    "assistant_model": ROLLS_BACK,
    "assistant_early_exit": ROLLS_BACK,
    "is_assistant": ROLLS_BACK,
    "use_mtp": ROLLS_BACK,
    "cache_implementation": "the model brings its own cache",
    "custom_generate": KNOWN_MODES,
}
SUPPORTED_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
# The argument that turns on each of transformers' other generation modes.
MODE_ARGUMENTS = {
    "contrastive_search": "penalty_alpha",
    "dola_generation": "dola_layers",
    "group_beam_search": "num_beam_groups",
    "constrained_beam_search": "constraints or force_words_ids",
}


def refuse_keywords(keywords: Mapping[str, Any]) -> None:
    """Raise for keyword arguments that the caller has left over, and would otherwise ignore.

    One in ``REFUSED`` passes only if it is None or False. Any other is unknown.
    """
    for name, value in keywords.items():
        if name in REFUSED and value is not None and value is not False:
            raise ValueError(f"{name} is not supported: {REFUSED[name]}")
    unknown = [name for name in keywords if name not in REFUSED]
    if unknown:
        raise ValueError(f"unknown keyword argument {unknown[0]!r}")


def refuse_settings(config: GenerationConfig) -> None:
    """Raise if a generation config turns on anything that a transformed model cannot do."""
    refuse_keywords({name: getattr(config, name, None) or None for name in REFUSED})
    mode = config.get_generation_mode().value
    if mode not in SUPPORTED_MODES:
        argument = MODE_ARGUMENTS.get(mode, "a new mode")
        raise ValueError(f"{mode} ({argument}) is not supported: {KNOWN_MODES}")
    if config.use_cache is False:
        raise ValueError("use_cache=False is not supported: it would feed every token again")
