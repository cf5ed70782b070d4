"""Try the decoders of public packages, unmodified, as tiny random models. ``make outside`` runs it.

    python -m tests.outside [NAME ...]

The packages are installed without their dependencies, which conflict. What they import for
training and downloading, and their decoders do not use, is replaced by stand-ins.
"""

import argparse
import fnmatch
import functools
import importlib.machinery
import os
import sys
import tempfile
import warnings
from importlib.metadata import version
from unittest import mock

os.environ |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}

import torch

import sh_compile
from .garbage import collect_seldom
from .promises import MAX_KL, assert_works, mean_kl
from .sweeping import BUDGET, attempt, renew_page

MARK = "<!-- make outside writes everything below. -->"
VOCAB = 64
WIDTH = 32
HEADS = 4
LAYERS = 2
POSITIONS = 256
UNUSED = (
    "assoc_scan", "boto3", "botocore", "cached_path", "google.api_core", "google.cloud",
    "jsonargparse", "lightning", "lightning_utilities",
    "omegaconf", "olmo_data", "tiktoken", "litgpt.api", "litgpt.utils",
    "litgpt.scripts", "litgpt.tokenizer", "litgpt.prompts", "torchtune.datasets", "torchtune.data",
    "torchtune.training", "torchtune.config", "torchtune.modules.transforms", "torchvision",
    "torchtune.modules.tokenizers", "torchtune.models.*._tokenizer", "torchao.dtypes.nf4tensor",
)  # fmt: skip


class StandIns:
    """A finder and a loader of modules."""

    def find_spec(self, name, *_):
        if any(fnmatch.fnmatch(f"{name}.", f"{unused}.*") for unused in UNUSED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock()

        module.__getattr__ = attribute


def x_transformers(**settings):
    from x_transformers import Decoder, TransformerWrapper

    layers = Decoder(
        dim=WIDTH, depth=LAYERS, heads=HEADS, attn_dim_head=8, verbose=False, **settings
    )
    return TransformerWrapper(num_tokens=VOCAB, max_seq_len=POSITIONS, attn_layers=layers)


def litgpt(name, **settings):
    from litgpt import GPT, Config

    sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "n_query_groups": 2}
    sizes |= {"head_size": 8, "intermediate_size": 48, "block_size": POSITIONS}
    return GPT(
        Config.from_name(name, vocab_size=VOCAB, padded_vocab_size=VOCAB, **sizes | settings)
    )


def torchtune(name, **settings):
    build = getattr(importlib.import_module(f"torchtune.models.{name}._component_builders"), name)
    sizes = {"num_layers": LAYERS, "num_heads": HEADS, "num_kv_heads": 2, "embed_dim": WIDTH}
    return build(VOCAB, max_seq_len=POSITIONS, intermediate_dim=48, **sizes | settings)


def olmo(**settings):
    from olmo import ModelConfig, OLMo

    sizes = {"d_model": WIDTH, "n_heads": HEADS, "n_layers": LAYERS, "embedding_size": None}
    config = ModelConfig(vocab_size=VOCAB, max_sequence_length=POSITIONS, **sizes, **settings)
    config.init_device = "cpu"
    config.init_std = 0.2
    return OLMo(config)


def from_scratch(module, name, **settings):
    config = {
        "vocab_size": VOCAB,
        "context_length": POSITIONS,
        "emb_dim": WIDTH,
        "n_heads": HEADS,
        "n_layers": LAYERS,
        "drop_rate": 0.1,
        "qkv_bias": True,
        "hidden_dim": 48,
        "head_dim": 8,
        "n_kv_groups": 2,
        "rope_base": 1e4,
        "rope_freq": None,
        "qk_norm": True,
        "dtype": torch.float32,
    }
    model = getattr(importlib.import_module(f"llms_from_scratch.{module}"), name)(config | settings)
    absent = {key: x for key, x in model.state_dict().items() if x.is_meta}  # until it is loaded
    model.load_state_dict({k: torch.randn(x.shape) / 4 for k, x in absent.items()}, False, True)
    return model


P = functools.partial
WINDOW = {"sliding_window_size": 10, "sliding_window_indices": [1, 0]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DECODERS = {
    "x-transformers": {
        "learned positions": x_transformers,
        "rotary": P(x_transformers, rotary_pos_emb=True, rotary_emb_dim=4),
        "memory keys": P(x_transformers, attn_num_mem_kv=3),
        "shifted tokens": P(x_transformers, shift_tokens=1),
        "flash, one KV head": P(x_transformers, attn_flash=True, attn_one_kv_head=True),
        "ALiBi": P(x_transformers, alibi_pos_bias=True),
    },
    "litgpt": {
        "Llama 3.2": P(litgpt, "Llama-3.2-1B"),
        "Mixtral": P(litgpt, "Mixtral-8x7B-v0.1", n_expert=4),
        "Gemma": P(litgpt, "Gemma-2b"),
        "Gemma 2": P(litgpt, "Gemma-2-2b", **WINDOW),
        "Pythia": P(litgpt, "pythia-14m", n_query_groups=HEADS),
    },
    "torchtune": {
        "Llama 2": P(torchtune, "llama2"),
        "Llama 3.1": P(torchtune, "llama3_1"),
        "Qwen2": P(torchtune, "qwen2"),
        "Gemma": P(torchtune, "gemma", head_dim=8),
    },
    "ai2-olmo": {
        "rotary": P(olmo, rope=True),
        "ALiBi": P(olmo, alibi=True),
        "learned positions, grouped queries": P(olmo, n_kv_heads=2),
    },
    "llms-from-scratch": {
        "GPT": P(from_scratch, "ch04", "GPTModel"),
        "Llama 3": P(from_scratch, "llama3", "Llama3Model"),
        "Qwen3": P(from_scratch, "qwen3", "Qwen3Model", num_experts=0),
        "Qwen3 with experts": P(from_scratch, "qwen3", "Qwen3Model", **EXPERTS),
    },
}


@torch.no_grad()
def check(build):
    torch.manual_seed(0)
    model = build().eval()
    lm = sh_compile.transform(model, BUDGET, backend="eager")
    logits = assert_works(model, lm, BUDGET)
    with tempfile.TemporaryDirectory() as folder:
        sh_compile.export_onnx(lm, folder)
        exported = assert_works(model, sh_compile.load_onnx(folder), BUDGET)
    assert mean_kl(exported, logits) <= MAX_KL, "the back ends disagree"
    return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of 'package, decoder'; by default all")
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    sys.meta_path.insert(0, StandIns())
    collect_seldom()
    rows = ["| package | decoder | result | note |", "|---|---|---|---|"]
    failed = False
    for package, decoders in DECODERS.items():
        for name, build in decoders.items():
            if not names or any(part in f"{package}, {name}" for part in names):
                status, detail = attempt(P(check, build)).values()
                rows.append(f"| {package} {version(package)} | {name} | {status} | {detail} |")
                failed |= status == "FAILED"
                print(rows[-1], flush=True)
    if not names and not failed:
        renew_page("outside.md", MARK, "\n".join(rows))
    sys.exit(failed)


if __name__ == "__main__":
    main()
