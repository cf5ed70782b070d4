"""A tiny random model of any type with several parts, by shrinking its default configuration."""

import contextlib
import functools
import inspect
import itertools
import math
import re
from copy import deepcopy

import torch
from transformers import AutoConfig, PreTrainedConfig

from .promises import random_ids
from .zoo import ZOO, wake

MOST_WEIGHTS, VOCAB, FIRST_MARK = 40_000_000, 256, 100
PATCH, SIDE = 4, 16  # pixels
SIZES = {
    r".*vocab_size.*": VOCAB,
    r".*(intermediate_size.*|ffn_dim|d_ff|dff|mlp_dim|ffn_hidden_size)": 48,
    r".*(head_dim|d_kv)": 16,
    r".*(hidden_size|hidden_dim|d_model|embed_dim|projection_dim|output_dim|output_size)": 64,
    r".*(_layers|depth)": 2,
    r".*heads": 4,
    r"(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_topk|moe_k": 2,
    r".*image_size": SIDE,
    r"(spatial_)?patch_size": PATCH,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
EXCEPTIONS = {  # what the sizes above leave inconsistent
    "cosmos3_edge glm46v glm4v glm4v_moe glm_ocr glmga hy_v4_vl paddleocr_vl qwen2_5_vl qwen2_vl": {
        "text_config": {"rope_parameters": ROPE | {"mrope_section": [2, 3, 3]}}
    },
    "llava_next llava_next_video llava_onevision": {"image_grid_pinpoints": [[SIDE, SIDE]]},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "gemma3": {"mm_tokens_per_image": 16},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "molmo2 molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "llama4": {"vision_config": {"intermediate_size": 256, "projector_input_dim": 64,
                                 "projector_output_dim": 64, "vision_output_dim": 64}},
    "glmasr voxtral": {"audio_config": {"intermediate_size": 256, "max_source_positions": 64}},
    "t5": {"decoder_start_token_id": 1},
}  # fmt: skip
# How many tokens may stand for one picture or sound.
COUNTS = 16, 4, 1, 17, 32, 36, 64, 25, 50, 12, 13, 375, 750
AUDIO_MASKS = "input_features_mask", "feature_attention_mask"
SPREAD = ("initializer_range", "init_std")  # the defaults make all logits alike


def shrunk(config, marks):
    """The arguments of a small configuration. Special tokens get ids from ``marks``."""
    own = {name: x for name, x in vars(config).items() if not name.startswith("_")}
    small = {name: 0.2 for name in SPREAD if name in own}
    for name, value in own.items():
        if isinstance(value, PreTrainedConfig):
            known = ZOO.get(value.model_type) if "text" in name else None
            part = known["kwargs"] if known else shrunk(value, marks)
            small[name] = part | {"model_type": value.model_type}
        elif re.fullmatch(r"(pad|bos|eos|decoder_start)_token_id", name):
            small[name] = {"pad": 0, "eos": 2}.get(name[:3], 1)
        elif type(value) is int and re.search(r"token_(id|index)$", name):
            small[name] = next(marks)
        elif size := next((n for rule, n in SIZES.items() if re.fullmatch(rule, name)), None):
            if type(value) is int:
                small[name] = min(size, value)
            elif isinstance(value, list | tuple) and name.endswith("_size"):
                small[name] = [min(size, x) for x in value]
    return small


def build(name, auto):
    kwargs = shrunk(AutoConfig.for_model(name), itertools.count(FIRST_MARK))
    for names, changes in EXCEPTIONS.items():
        for key, value in changes.items() if name in names.split() else ():
            kwargs[key] = kwargs.get(key, {}) | value if key.endswith("_config") else value
    with torch.device("meta"):
        weights = auto.from_config(AutoConfig.for_model(name, **deepcopy(kwargs))).num_parameters()
    assert weights <= MOST_WEIGHTS, f"it still has {weights} weights"
    torch.manual_seed(0)
    return wake(auto.from_config(AutoConfig.for_model(name, **kwargs)))


def media(config):
    """What a processor might give for two rows. Each model takes few of these."""
    randn = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    if audio := getattr(config, "audio_config", None):
        bins = getattr(audio, "num_mel_bins", 128)
        for frames in (100, 2 * getattr(audio, "max_source_positions", 100)):
            masks = dict.fromkeys(AUDIO_MASKS, torch.ones(2, frames, dtype=torch.int64))
            yield "audio", {"input_features": randn(2, bins, frames), **masks}
    patches = SIDE // PATCH
    sizes = {
        "image_grid_thw": torch.tensor([[1, patches, patches]] * 2),
        "spatial_shapes": torch.full((2, 2), patches),
        "image_merge_sizes": torch.ones(2, dtype=torch.int64),
    }
    picture, patch, count = (3, SIDE, SIDE), (3, PATCH, PATCH), patches**2
    flat = math.prod(patch)
    for shape in [
        (2, *picture), (2, 1, *picture), (2, 2, *picture), (2 * count, *patch),
        (2 * count, flat), (2 * count, 2 * flat), (2, count, flat),
    ]:  # fmt: skip
        given = {"pixel_values": randn(shape), **sizes}
        yield "image", given
        yield "image", given | {"image_sizes": torch.full((2, 2), SIDE)}
    yield "image", given | {"pixel_attention_mask": torch.ones(2, count, dtype=torch.int64)}


def inputs(model):
    """A padded batch with pictures or sounds that change the model's logits, found by trying."""
    taken = inspect.signature(model.forward).parameters
    for (kind, given), count in itertools.product(media(model.config), COUNTS):
        marks = (getattr(model.config, f"{kind}_token_{end}", None) for end in ("id", "index"))
        if (mark := next((x for x in marks if x is not None), None)) is None:
            continue
        ids = random_ids(2, count + 12)
        ids[:, 5 : 5 + count] = mark
        mask = (torch.arange(count + 12) >= torch.tensor([[0], [2]])).long()
        own = {"input_ids": ids, "attention_mask": mask, **given}
        own |= dict.fromkeys(["mm_token_type_ids", "token_type_ids"], (ids == mark).long())
        own = {name: x for name, x in own.items() if name in taken}
        other = {name: -x if x.is_floating_point() else x for name, x in own.items()}
        with contextlib.suppress(Exception):
            logits = model(**own).logits
            if logits.shape[1] == ids.shape[1] and not logits.equal(model(**other).logits):
                model.generate(**own, max_new_tokens=1)
                return own
    return None
