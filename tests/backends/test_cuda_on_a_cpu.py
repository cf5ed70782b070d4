"""What CUDA does differently, as far as a CPU can be made to show it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch

import sh_compile
from sh_compile import verify
from sh_compile.backends.bindings import BindingMemo
from sh_compile.backends.onnx.export.recorder import Recorder
from sh_compile.backends.onnx.export.rules import RULES
from sh_compile.backends.onnx.run import cuda_libraries, placement, runner, sessions
from sh_compile.runtime import State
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


def test_a_cuda_provider_that_cannot_load_names_the_missing_libraries(monkeypatch, capsys):
    def preload():
        print("Failed to load something")
        present.update(["libcurand.so.10", "libcudnn.so.9"])

    present = {"libcublasLt.so.13", "libcudart.so.13"}
    monkeypatch.setattr(sessions.ort, "get_available_providers", lambda: [sessions.CUDA])
    monkeypatch.setattr(sessions.ort, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(sessions.ort, "preload_dlls", preload)
    monkeypatch.setattr(cuda_libraries, "_loads", present.__contains__)
    with pytest.raises(ValueError, match=r"start: libcublas.so.13 cannot .* libcuda.so.1 .*driver"):
        sessions.check_providers([sessions.CUDA])
    assert not capsys.readouterr().out  # where a reply is printed
    present.update(["libcublas.so.13", "libcuda.so.1"])
    assert sessions.check_providers([sessions.CUDA])


def test_only_nodes_that_read_no_data_may_be_on_the_cpu_without_a_warning():
    x = ir.val("x")
    shape = ir.node("Shape", [x], name="shape")
    size = ir.node("ReduceProd", shape.outputs, name="size")
    mean = ir.node("Div", [x, *size.outputs], name="mean")
    graph = ir.Graph([x], mean.outputs, nodes=[shape, size, mean])
    assert placement.nodes_on_shapes(graph) == {"shape", "size"}


def test_caches_that_take_turns_keep_their_bindings_and_are_not_kept_alive():
    memo = BindingMemo()
    token = [np.zeros((1, 1))]
    states = [State(), State()]
    first = [memo.get(token, state, object) for state in states]
    assert [memo.get(token, state, object) for state in states] == first
    assert memo.get([np.zeros((1, 2))], states[0], object) not in first
    del states[0]
    assert memo.get(token, State(), object) not in first and len(memo.entries) == 2


def test_tf32_is_off_in_onnx_runtime_and_allowed_for_in_torch(monkeypatch):
    monkeypatch.setattr(sessions.ort, "get_available_providers", lambda: [sessions.CUDA])
    given = [sessions.CUDA, (sessions.CUDA, {"use_tf32": 1})]
    assert [options["use_tf32"] for _, options in sessions.check_providers(given)] == [0, 1]
    assert verify.arithmetic(torch.float32, "cuda") == torch.float32
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    found = [verify.arithmetic(torch.float32, device) for device in ("cuda", "cpu")]
    assert found == [torch.float16, torch.float32]


@pytest.mark.filterwarnings("ignore:.*provider")
def test_a_session_captures_few_graphs_and_serves_one_thread(monkeypatch, export_of, tmp_path):
    monkeypatch.setattr(runner, "MOST_GRAPHS", 2)
    export_of("nano", tmp_path)
    lm = transformed("nano")
    capturing = sh_compile.load_onnx(tmp_path, CAPTURING)
    token = random_ids(1, 1)
    outputs = [capturing(token) for _ in range(4)]
    assert len(capturing.engine.runner.captured) == 2
    for output in outputs:
        assert_close(output.logits, lm(token).logits)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="only the thread"):
        pool.submit(capturing, token).result()


def test_a_graph_with_a_loop_is_not_captured(export_of, tmp_path):
    export_of("lfm2", tmp_path)
    with pytest.warns(UserWarning, match="left off"):
        assert not sh_compile.load_onnx(tmp_path, CAPTURING).engine.runner.captures


def test_a_matmul_that_is_wider_than_its_operands_is_exported():
    recorder = Recorder({})
    x = recorder.add_input("x", [4, 4], "float16")
    value = RULES["mm"](recorder.translator, torch.empty(4, 4), x, x, torch.float32)
    assert [operand.dtype for operand in value.producer().inputs] == [ir.DataType.FLOAT] * 2
