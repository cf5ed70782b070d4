"""Folders that were saved on one device and are loaded on the other."""

import pytest

import sh_compile
from sh_compile.backends.torch.saved import writing
from ..models import transformed
from ..promises import INPUTS_QUANTIZED, MAX_KL, mean_kl
from .models import decoded, on_gpu

pytestmark = pytest.mark.gpu


def lowerings(lm):
    return {site.lowering for site in lm.report.sites}


def test_it_loads_on_a_cpu_and_its_report_says_what_runs(tmp_path):
    settings = {"kv_bits": 8, "weight_bits": 8}
    on_gpu("gemma2", **settings).save_pretrained(tmp_path)
    assert "fused_attention" in (tmp_path / "graphs.json").read_text()
    logits, _ = decoded(sh_compile.load(tmp_path, backend="eager"), steps=4)
    expected, _ = decoded(transformed("gemma2", **settings), steps=4)
    assert mean_kl(logits, expected) <= INPUTS_QUANTIZED
    assert lowerings(sh_compile.load(tmp_path, device="cuda")) == {"Triton kernel"}
    assert lowerings(sh_compile.load(tmp_path)) == {"native kernel"}


def test_one_from_a_cpu_with_a_quantized_cache_runs_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "compile_natively", lambda *_, **__: None)  # which no GPU runs
    transformed("llama", backend="inductor", kv_bits=8).save_pretrained(tmp_path)
    graphs = (tmp_path / "graphs.json").read_text()
    assert "native_store" in graphs and "native_decode" in graphs
    logits, _ = decoded(sh_compile.load(tmp_path, device="cuda", backend="eager"), steps=4)
    expected, _ = decoded(transformed("llama", kv_bits=8), steps=4)
    assert mean_kl(logits, expected) <= MAX_KL
