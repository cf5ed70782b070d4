"""A tiny random model of any multimodal or seq2seq type, by shrinking its default config."""

import functools
import itertools
import re
from copy import deepcopy

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from .zoo import ZOO, wake

SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MOST_WEIGHTS = 40_000_000
VOCAB = 256
FIRST_MARK = 100
PATCH, SIDE = 4, 16  # pixels
CODES = 32  # the size of the codebook of a model that turns an image into tokens
FIRST_CODE = 192  # the id of the first such token
SIZES = {
    r".*vocab_size.*": VOCAB,
    r".*(intermediate_size.*|ffn_dim|d_ff|dff|mlp_dim|ffn_hidden_size)": 48,
    r".*(head_dim|d_kv)": 16,
    r".*(hidden_size|hidden_dim|d_model|embed_dim|projection_dim|output_dim|output_size)": 64,
    r"codebook_dim|adapter_(in_dim|out_dim|input_size)": 64,
    r"layers|.*(_layers|depth)": 2,
    r".*heads": 4,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"codebook_size|num_embeddings": CODES,
    r"(base|latent)_channels": 32,
    r"num_experts_per_tok|moe_topk|moe_k": 2,
    r".*image_size": SIDE,
    r"(spatial_)?patch_size": PATCH,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}


def vocabulary(code):
    ids = {code.format(n): FIRST_CODE + n for n in range(CODES)}
    return ids | {"<image>": FIRST_CODE - 1, "<|extra_200|>": FIRST_CODE - 2}


EXCEPTIONS = {  # what the sizes above leave inconsistent, and what has no default
    "cosmos3_edge glm46v glm4v glm4v_moe glm_ocr glmga hunyuan_vl hy_v4_vl paddleocr_vl "
    "qwen2_5_omni_thinker qwen2_5_vl qwen2_vl": {
        "text_config.rope_parameters": ROPE | {"mrope_section": [2, 3, 3]}
    },
    "ernie4_5_vl_moe": {"text_config.rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}},
    "hunyuan_vl": {"text_config.head_dim": 16},
    "granite4_vision llava_next llava_next_video llava_onevision": {
        "image_grid_pinpoints": [[SIDE, SIDE]]
    },
    "granite4_vision": {"downsample_rate": "2/4", "deepstack_layer_map": [[-1, 0]]},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "gemma3 shieldgemma2": {"mm_tokens_per_image": 16},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "molmo2 molmo3": {"adapter_config.vision_feature_layer": [1, 0],
                      "vision_config.num_position_embeddings": 16},
    "llama4": {"vision_config.intermediate_size": 256, "vision_config.projector_input_dim": 64,
               "vision_config.projector_output_dim": 64, "vision_config.vision_output_dim": 64},
    "glmasr voxtral": {"audio_config.intermediate_size": 256,
                       "audio_config.max_source_positions": 64},
    "t5 udop": {"decoder_start_token_id": 1},
    "chameleon emu3": {"image_token_id": FIRST_CODE - 1,
                       "vq_config.channel_multiplier": [1, 1, 1], "vq_config.resolution": SIDE},
    "chameleon": {"vocabulary_map": vocabulary("IMGIMG{}Z")},
    "emu3": {"vocabulary_map": vocabulary("<|visual token {:06}|>"), "vq_config.hidden_size": 32},
    "apertus1p5": {"image_token_offset": FIRST_CODE, "audio_token_offset": FIRST_CODE + CODES,
                   "vision_config.channel_multiplier": [1, 1, 1]},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"],
                      "text_config.num_experts_per_tok": 2},
    "deepseek_ocr2 unlimited_ocr": {"vision_config.sam_config.downsample_channels": [32, 64]},
    "deepseek_vl_hybrid": {"high_res_vision_config.global_attn_indexes": [0]},
    "diffusion_gemma": {"text_config.num_experts": 4, "text_config.top_k_experts": 2,
                        "text_config.moe_intermediate_size": 48},
    "dots3_note": {"vision_config.mlp_layer_types": ["dense", "sparse"]},
    "mistral4": {"head_dim": 32, "qk_head_dim": 32},
    "qwen2_5_omni_thinker": {"vision_start_token_id": FIRST_MARK - 1},
    "florence2": {"vision_config.embed_dim": [32] * 4, "vision_config.patch_size": [7, 3, 3, 3]},
    "glm5_next": {"text_config.layer_types": ["linear_attention", "indexed_attention"]},
    "muse_glimmer muse_spark": {"out_hidden_size": 256},
    "muse_spark": {"audio_config.num_hidden_layers": 4, "audio_config.hidden_sizes": [16] * 4},
    "nemotron_h_omni": {"vision_config.video_temporal_patch_size": 2},
    "step3p7": {"text_config.sliding_window": 8},
    "minicpm_ocr minicpmv4_6 minicpmv4_7": {"insert_layer_id": 0},
    "gemma4": {"vision_config": {"model_type": "gemma4_vision", "hidden_size": 64, "head_dim": 16,
               "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4,
               "num_key_value_heads": 4, "patch_size": PATCH, "pooling_kernel_size": 2}},
    "gemma4_unified": {"vision_config": {"patch_size": PATCH, "pooling_kernel_size": 1,
                                         "mm_embed_dim": 64, "output_proj_dims": 64}},
    "blip-2 instructblip instructblipvideo": {"num_query_tokens": 4},
    "kosmos-2 kosmos-2.5": {"latent_query_num": 4},
    "granite_docling": {"vision_config.deepstack_visual_indexes": [0]},
    "mllama": {"vision_config.intermediate_layers_indices": [0],
               "vision_config.vision_output_dim": 128, "text_config.cross_attention_layers": [1]},
    "vision-encoder-decoder": {"decoder.is_decoder": True, "decoder.add_cross_attention": True,
                               "decoder_start_token_id": 1},
}  # fmt: skip
SPREAD = ("initializer_range", "init_std")  # the defaults make all logits alike


def shrunk(config, marks):
    """The arguments of a small configuration. Special tokens get ids from ``marks``."""
    own = {name: x for name, x in vars(config).items() if not name.startswith("_")}
    small = {name: 0.2 for name in SPREAD if name in own}
    for name, value in own.items():
        if isinstance(value, PreTrainedConfig):
            known = ZOO.get(value.model_type) if "text" in name else None
            part = deepcopy(known["kwargs"]) if known else shrunk(value, marks)
            small[name] = part | {"model_type": value.model_type}
        elif re.fullmatch(r"(pad|bos|eos|decoder_start)_token_id", name):
            small[name] = {"pad": 0, "eos": 2}.get(name[:3], 1)
        elif _is_special(name, value):
            small[name] = next(marks)
        elif size := next((n for rule, n in SIZES.items() if re.fullmatch(rule, name)), None):
            if type(value) is int:
                small[name] = min(size, value)
            elif isinstance(value, list | tuple) and name.endswith("_size"):
                small[name] = [min(size, x) for x in value]
    return small


def _is_special(name, value):
    if value is None:
        return bool(re.fullmatch(r"(image|video|audio)_token_(id|index)", name))
    is_id = type(value) is int and re.search(r"_(id|index)$", name)
    return is_id and ("token_i" in name or value >= VOCAB)


def build(name):
    kind = getattr(transformers, (WITH_IMAGES | SEQ2SEQ)[name])
    kwargs = shrunk(AutoConfig.for_model(name), itertools.count(FIRST_MARK))
    for names, changes in EXCEPTIONS.items():
        for path, value in changes.items() if name in names.split() else ():
            *parts, key = path.split(".")
            functools.reduce(dict.get, parts, kwargs)[key] = value
    with torch.device("meta"):
        weights = kind._from_config(AutoConfig.for_model(name, **deepcopy(kwargs))).num_parameters()
    assert weights <= MOST_WEIGHTS, f"it still has {weights} weights"
    torch.manual_seed(0)
    return wake(kind._from_config(AutoConfig.for_model(name, **deepcopy(kwargs))))
