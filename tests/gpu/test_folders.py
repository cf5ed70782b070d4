"""A folder that was saved from a GPU, with the Triton kernels' operators in its graph."""

import pytest

import sh_compile
from ..models import transformed
from ..promises import INPUTS_QUANTIZED, mean_kl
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
