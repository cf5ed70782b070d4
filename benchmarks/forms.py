"""docs/onnx.md on experts, hybrids and large budgets. All models are random.

    python benchmarks/forms.py [--only SECTION ...]

It uses only the first release's interface, so PYTHONPATH can name another checkout to compare with.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch
import transformers
from systems import peak_bytes

import sh_compile

WIDE = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
HYBRIDS = {
    "lfm2": {"intermediate_size": 4096, "layer_types": ["conv", "conv", "conv", "full_attention"]},
    "bamba": {"intermediate_size": 4096, "attn_layer_indices": [3], "mamba_n_heads": 32},
    "qwen3_5_text": {
        "intermediate_size": 3584,
        "head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
}
MIXTRAL = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 448,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
}


def transformed(kind: str, budget: int, **config: Any) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **config), dtype=torch.float32
    )
    return sh_compile.transform(model, budget, backend="eager")


def seconds(lm: Any, rows: int, tokens: int, calls: int = 1) -> float:
    """Return the seconds that one call takes, as the best of three runs."""
    ids = torch.randint(1000, (calls, rows, tokens))
    times = []
    for _ in range(3):
        cache = lm.new_cache(rows)
        start = time.perf_counter()
        for some in ids:
            lm(some, cache=cache, logits_to_keep=1)
        times.append(time.perf_counter() - start)
    return min(times) / calls


def prefill_alone(folder: str) -> tuple[float, int]:
    lm = sh_compile.load_onnx(folder)
    peak_bytes("cpu")
    before = psutil.Process().memory_info().rss
    return seconds(lm, 4, 256), peak_bytes("cpu") - before


def experts(folder: str) -> None:
    lm = transformed("mixtral", 768, **MIXTRAL)
    sh_compile.export_onnx(lm, folder)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        ours, added = pool.submit(prefill_alone, folder).result()
    size = sum(x.nbytes for x in lm.graph_module.state_dict().values())
    theirs = seconds(lm, 4, 256)
    print(
        f"{size / 2**20:.0f} MiB of weights: prefill adds {added / 2**20:.0f} MiB, "
        f"and takes {ours / theirs:.2f} of torch's time"
    )
    for count in (8, 64):
        more = MIXTRAL | {"num_local_experts": count, "intermediate_size": 2048}
        sh_compile.export_onnx(transformed("mixtral", 768, **more), folder)
        step = seconds(sh_compile.load_onnx(folder), 1, 1, 50)
        print(f"2 of {count} experts: {1000 * step:.1f} ms a decode step")


def hybrids(folder: str) -> None:
    for kind, own in HYBRIDS.items():
        sh_compile.export_onnx(transformed(kind, 768, num_hidden_layers=4, **WIDE, **own), folder)
        lm = sh_compile.load_onnx(folder)
        rate = 256 / seconds(lm, 1, 256)
        step = seconds(lm, 1, 1, 30)
        print(f"{kind}: {rate:.0f} prompt tokens a second, {1000 * step:.1f} ms a decode step")


def budgets(folder: str) -> None:
    for budget in (512, 51_200):
        tiny = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        lm = transformed("llama", budget, vocab_size=256, num_hidden_layers=2, **tiny)
        peak_bytes("cpu")
        start = time.perf_counter()
        sh_compile.export_onnx(lm, folder)
        took = time.perf_counter() - start
        print(f"budget {budget}: {took:.0f} s, {peak_bytes('cpu') / 1e9:.2f} GB")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (budgets, experts, hybrids)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            sections[name](scratch)
