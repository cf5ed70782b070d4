"""Files that released versions wrote must open in every later one. Never rewrite them."""

from pathlib import Path

import pytest
import safetensors.torch

import sh_compile

from . import plain
from .promises import MAX_KL, mean_kl

VERSIONS = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.mark.parametrize("back_end", ["torch", "onnx"])
@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_plan_export_and_cache_go_on_as_they_did(folder, back_end):
    if back_end == "onnx":
        lm = sh_compile.load_onnx(folder / "export")
    else:
        model = plain.rotary(layers=1)
        safetensors.torch.load_model(model, folder / "weights.safetensors")
        lm = sh_compile.transform(model, folder / "plan.json", kv_bits=4, backend="eager")
    then = safetensors.torch.load_file(folder / "continuation.safetensors")
    logits = lm(then["tokens"], cache=lm.load_cache(folder / "cache.safetensors")).logits
    assert mean_kl(logits, then["logits"]) <= MAX_KL
