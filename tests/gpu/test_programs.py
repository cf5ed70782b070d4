"""Whole programs on a CUDA device: the README's example, and the benchmark."""

import json
import runpy
import sys

import pytest
from transformers import AutoTokenizer

import sh_compile
from ..models import SMOL, pretrained
from .hardware import ROOT

pytestmark = pytest.mark.gpu


@pytest.mark.slow
def test_the_readmes_example_answers_its_question():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    lm = sh_compile.transform(pretrained(SMOL).cuda(), budget=320)
    text = (ROOT / "examples/story.txt").read_text() + "\n\nWhat was the brown dog afraid of?"
    chat = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = lm.generate(**prompt.to("cuda"), max_new_tokens=40)
    reply = tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(reply)
    assert "water" in reply
    assert None not in lm.engine.runner.cuda_graphs.captured.values()


def test_the_benchmark_runs_at_a_tiny_size(monkeypatch, tmp_path, capsys):
    output = tmp_path / "results.json"
    sizes = ["--tiny", "--tokens=60", "--budget=24", "--most-rows=3"]
    monkeypatch.setattr(sys, "argv", ["gpu.py", *sizes, f"--output={output}"])
    monkeypatch.syspath_prepend(ROOT / "benchmarks")  # as Python does for a script
    runpy.run_path(str(ROOT / "benchmarks/gpu.py"), run_name="__main__")
    results = json.loads(output.read_text())
    assert [results[name]["largest_batch"] for name in ("stock", "ours")] == [3, 3]
    assert results["ours"]["limit_seconds"] < results["stock"]["limit_seconds"]
    assert "times the bandwidth limit" in capsys.readouterr().out
