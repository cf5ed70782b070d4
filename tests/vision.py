"""Tiny random vision-language models, and what their processors would give them."""

import functools

import torch
import transformers

from .promises import random_ids

IMAGE, START = 60, 61  # ids
TEXT = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2,
    "max_position_embeddings": 256, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0,
}  # fmt: skip
VISION = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 16, "patch_size": 4, "initializer_range": 0.2,
}  # fmt: skip
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
GRID = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32,
    "patch_size": 2, "window_size": 8, "fullatt_block_indexes": [0],
}  # fmt: skip
CONFIGS = {
    "llava": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
        "image_token_index": IMAGE,
        "vision_feature_layer": -1,
    },
    "smolvlm": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION,
        "image_token_id": IMAGE,
        "scale_factor": 1,
        "pad_token_id": 0,
    },
    "qwen2_5_vl": {
        "text_config": TEXT | {"rope_parameters": MROPE},
        "vision_config": GRID,
        "image_token_id": IMAGE,
        "vision_start_token_id": START,
    },
    "gemma3": {
        "text_config": TEXT | {"head_dim": 16},
        "vision_config": VISION,
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 16,
    },
}


@functools.cache
def build(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    return transformers.AutoModelForImageTextToText.from_config(config).float().eval()


def inputs(name, seed=0, rows=2, after=6):
    """Each row has an image of 16 tokens. The last row is padded on the left."""
    ids = random_ids(rows, 21 + after)
    ids[:, 4] = START
    ids[:, 5:21] = IMAGE
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    shapes = {"smolvlm": (rows, 1, 3, 16, 16), "qwen2_5_vl": (rows * 64, 24)}
    seeded = torch.Generator().manual_seed(seed)
    pixels = torch.randn(shapes.get(name, (rows, 3, 16, 16)), generator=seeded)
    given = {"input_ids": ids, "attention_mask": mask, "pixel_values": pixels}
    if name == "qwen2_5_vl":
        given["image_grid_thw"] = torch.tensor([[1, 8, 8]] * rows)
        given["mm_token_type_ids"] = (ids == IMAGE).int()
    return given | ({"token_type_ids": (ids == IMAGE).long()} if name == "gemma3" else {})
