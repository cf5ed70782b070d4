"""What CUDA does differently, as far as a CPU can be made to show it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch

import sh_compile
from sh_compile import verify
from sh_compile.backends.onnx.export.recorder import Recorder
from sh_compile.backends.onnx.export.rules import RULES
from sh_compile.backends.onnx.run import runner, sessions
from ..models import transformed
from ..promises import assert_close, random_ids

CAPTURING = [(sessions.CPU, {sessions.CUDA_GRAPH: 1})]  # which that provider does not read


def test_eviction_does_not_depend_on_how_topk_takes_ties(monkeypatch, tmp_path):
    def last_first(t, out, x, count, dim, *how):
        values, places = plain(t, out, t.slice(x, dim, -1, -(2**62), -1), count, dim, *how)
        return values, t("Sub", t.of(x.shape[dim] - 1), places)

    plain = RULES["topk"]
    tokens = random_ids(1, 400)
    monkeypatch.setitem(RULES, "topk", last_first)
    sh_compile.export_onnx(lm := transformed("rotary", 320, policy="window"), tmp_path)
    ours, theirs = (m(tokens).cache.positions(0) for m in (sh_compile.load(tmp_path), lm))
    assert torch.equal(ours, theirs)


def test_tf32_is_off_in_onnx_runtime_and_allowed_for_in_torch(monkeypatch):
    monkeypatch.setattr(sessions.ort, "get_available_providers", lambda: [sessions.CUDA])
    given = [sessions.CUDA, (sessions.CUDA, {"use_tf32": 1})]
    assert [options["use_tf32"] for _, options in sessions.check_providers(given)] == [0, 1]
    assert verify.arithmetic(torch.float32, "cuda") == torch.float32
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    found = [verify.arithmetic(torch.float32, device) for device in ("cuda", "cpu")]
    assert found == [torch.float16, torch.float32]


@pytest.mark.filterwarnings("ignore:.*provider")
def test_a_session_captures_few_graphs_and_serves_one_thread(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "MOST_GRAPHS", 2)
    sh_compile.export_onnx(lm := transformed("nano"), tmp_path)
    capturing = sh_compile.load_onnx(tmp_path, CAPTURING)
    token = random_ids(1, 1)
    outputs = [capturing(token) for _ in range(4)]
    assert len(capturing.engine.runner.captured) == 2
    for output in outputs:
        assert_close(output.logits, lm(token).logits)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="only the thread"):
        pool.submit(capturing, token).result()


def test_a_graph_with_a_loop_is_not_captured(tmp_path):
    sh_compile.export_onnx(transformed("lfm2"), tmp_path)
    with pytest.warns(UserWarning, match="left off"):
        assert not sh_compile.load_onnx(tmp_path, CAPTURING).engine.runner.captures


def test_a_matmul_that_is_wider_than_its_operands_is_exported():
    recorder = Recorder({})
    x = recorder.add_input("x", [4, 4], "float16")
    value = RULES["mm"](recorder.translator, torch.empty(4, 4), x, x, torch.float32)
    assert [operand.dtype for operand in value.producer().inputs] == [ir.DataType.FLOAT] * 2
