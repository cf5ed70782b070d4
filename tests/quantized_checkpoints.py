"""Tiny llamas, quantized and saved by the libraries that make such checkpoints."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from . import fake, zoo
from .models import byte_tokenizer

# GGUF's name of each of a llama's modules.
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def tiny_llama(**settings):
    torch.manual_seed(0)
    ends = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    sizes = {"vocab_size": 258, "intermediate_size": 128, "num_hidden_layers": 1}
    return zoo.build("llama", **sizes, **ends, **settings)


def save_compressed_tensors(folder, dtype=torch.bfloat16, inputs=None, **weights):
    """Quantize the layers by their largest weights. The head stays as it is."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny_llama(attention_bias=True).to(dtype)
    weights = {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": True} | weights
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (m for m in model.modules() if hasattr(m, "quantization_scheme")):
        groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
        found = calculate_qparams(*groups.aminmax(dim=-1), layer.quantization_scheme.weights)
        layer.weight_scale.copy_(found[0])
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(found[1])
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    byte_tokenizer().save_pretrained(folder)


def load_in_bitsandbytes(folder, bits):
    pytest.importorskip("bitsandbytes")
    tiny_llama().save_pretrained(folder)
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def save_gguf(path, kind, **kinds):
    """Write the matrices as ``kind``, but for those that ``kinds`` has by their GGUF names."""
    gguf = pytest.importorskip("gguf")
    model = tiny_llama()
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    vocabulary = fake.byte_level_core().get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*sorted(vocabulary, key=vocabulary.get), "ab"])
    writer.add_token_merges(["a b"])
    writer.add_token_types([3] + [1] * len(vocabulary))  # a control token, and normal ones
    writer.add_eos_token_id(0)
    for name, weight in model.state_dict().items():
        for ours, theirs in GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        own = kinds.get(name.split(".")[-2], kind) if weight.ndim == 2 else "F32"
        stored = gguf.GGMLQuantizationType[own]
        data = gguf.quantize(np.asarray(weight), stored)
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
