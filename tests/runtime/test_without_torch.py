"""The runtime drives an export with numpy alone."""

import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

import sh_compile
from ..promises import assert_close

STORED = Path(__file__).parents[1] / "stored" / "version-1"
HOST = """
import sys
sys.modules.update(torch=None, transformers=None)
import safetensors.numpy
from sh_compile.backends.onnx.run.runner import open_folder
from sh_compile.backends.onnx.run.sessions import check_providers
from sh_compile.runtime import Device

stored, out = sys.argv[1:]
engine, _ = open_folder(f"{stored}/export", check_providers(None), Device(), threads=2)
tokens = safetensors.numpy.load_file(f"{stored}/continuation.safetensors")["tokens"]
cache = engine.load_cache(f"{stored}/cache.safetensors").clone()
logits = engine.feed(cache, tokens, tokens >= 0, keep=0)
cache.save(f"{out}/cache")
safetensors.numpy.save_file({"logits": logits, "held": cache.positions(0)}, f"{out}/results")
"""


def test_numpy_gives_what_torch_gives(tmp_path):
    result = subprocess.run([sys.executable, "-c", HOST, STORED, tmp_path], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    theirs = safetensors.torch.load_file(tmp_path / "results")

    lm = sh_compile.load_onnx(STORED / "export")
    tokens = safetensors.torch.load_file(STORED / "continuation.safetensors")["tokens"]
    ours = lm(tokens, cache=lm.load_cache(STORED / "cache.safetensors"))
    assert_close(theirs["logits"], ours.logits)
    assert torch.equal(theirs["held"], ours.cache.positions(0))
    caches = ours.cache, lm.load_cache(tmp_path / "cache")
    assert_close(*(lm(tokens, cache=cache).logits for cache in caches))
