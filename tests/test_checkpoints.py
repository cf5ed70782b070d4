"""Real checkpoints. The largest cases are left to ``make test-slow``."""

from pathlib import Path

import onnx
import pytest
import torch
from transformers import AutoTokenizer

import sh_compile
from sh_compile.testing import assert_parity
from . import zoo
from .models import CHECKPOINTS, GPT2, SMOL, pretrained
from .promises import MAX_KL, mean_kl, random_ids

BUDGET = 64


def story(name, length):
    text = (Path(__file__).parents[1] / "examples" / "story.txt").read_text()
    return torch.tensor([AutoTokenizer.from_pretrained(name).encode(text)[:length]])


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        pytest.param(name, attention, marks=() if attention == in_ci else pytest.mark.slow)
        for name, in_ci in zip(CHECKPOINTS, ["sdpa", None, None], strict=True)
        for attention in ("sdpa", "eager")
    ],
)
def test_exact_until_full(name, attention):
    model = pretrained(name, attention)
    lm = sh_compile.transform(model, BUDGET, backend="eager")
    assert_parity(model, lm, story(name, BUDGET))
    if name == SMOL:
        keys_and_values = 30 * 3 * BUDGET * 2 * 64 * 4
        assert keys_and_values < lm.new_cache().nbytes < 1.1 * keys_and_values


def test_recall_finds_a_fact_that_eviction_loses():
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    model = pretrained(GPT2)
    fact = tokenizer.encode("\nThe key of the vault is Marzipan.\n")
    cue = tokenizer.encode("\nThe key of the vault is")
    text = story(GPT2, 1300)[0].tolist()  # past the 1024 positions that gpt2 has
    lm = sh_compile.transform(model, 160, backend="eager", recall=True)
    for at in (100, 900):  # the restart skips the first, and the second is evicted after it
        prompt = torch.tensor([text[:at] + fact + text[at:] + cue])
        assert "Marzipan" in tokenizer.decode(lm.generate(prompt, max_new_tokens=4)[0, -4:])
        unaided = lm(prompt, logits_to_keep=1).logits.argmax()
        assert unaided != fact[len(cue)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_onnx(name, tmp_path):
    model = pretrained(name)
    tokens = story(name, 5 * BUDGET)
    lm = sh_compile.transform(model, BUDGET, backend="eager")
    sh_compile.export_onnx(lm, tmp_path)
    for path in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
    assert size(tmp_path) <= 1.1 * sum(weight.nbytes for weight in model.parameters())
    exported = sh_compile.load_onnx(tmp_path)
    assert_parity(model, exported, tokens[:, :BUDGET])
    assert mean_kl(exported(tokens).logits[:, BUDGET:], lm(tokens).logits[:, BUDGET:]) <= MAX_KL


@pytest.mark.slow
def test_a_model_over_2_gb_exports_moves_and_runs(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 6}
    model = zoo.build("llama", initializer_range=0.02, **sizes)
    sh_compile.export_onnx(sh_compile.transform(model, 32, backend="eager"), tmp_path / "here")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert size(moved) > 2**31
    exported = sh_compile.load_onnx(moved)
    assert_parity(model, exported)
    assert exported(random_ids(1, 100)).logits.isfinite().all()


@pytest.mark.slow
def test_a_twentieth_of_the_bytes_holds_576_slots_and_the_ids():
    lm = sh_compile.transform(pretrained(SMOL), 576, kv_bits=4, backend="eager", recall=True)
    assert lm.new_cache().nbytes + 4 * 4000 <= 4000 * 30 * 3 * 2 * 64 * 2 / 20
