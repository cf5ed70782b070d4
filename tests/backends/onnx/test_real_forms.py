"""Exports of 16-bit models, experts, hybrids and large budgets, and folders changed afterwards."""

import copy
import json
from collections import Counter

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import sh_compile
from sh_compile.backends.onnx.export.convert import convert_eviction
from sh_compile.policies import merge
from sh_compile.policies.eviction import eviction_kinds
from ...models import original, transformed
from ...promises import MAX_KL, assert_close, assert_rows_independent, mean_kl, random_ids


def operators(folder):
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    return Counter(node.op_type for node in ir.load(folder / "model.onnx").graph)


@pytest.mark.parametrize("name", ["lfm2", pytest.param("llama", marks=pytest.mark.slow)])
def test_bfloat16_becomes_float32_and_says_so(name, tmp_path):
    with pytest.warns(UserWarning, match="bfloat16, so the export is in float32"):
        sh_compile.export_onnx(lm := transformed(name, dtype=torch.bfloat16), tmp_path)
    exported = sh_compile.load(tmp_path)
    tokens = random_ids(2, 24)
    widened = copy.deepcopy(original(name, torch.bfloat16)).float()
    assert_close(exported(tokens).logits, widened(tokens).logits)
    assert exported.report.cache_bytes == exported.new_cache().nbytes > lm.report.cache_bytes
    weights = ir.load(tmp_path / "model.onnx").graph.initializers.values()
    assert {w.dtype for w in weights if w.const_value.size > 64} == {ir.DataType.FLOAT}


@pytest.mark.filterwarnings("error")
def test_the_user_may_choose_the_type(tmp_path):
    lm = transformed("llama", dtype=torch.bfloat16)
    tokens = random_ids(2, 24)
    sh_compile.export_onnx(lm, tmp_path, dtype=torch.float16)
    exported = sh_compile.load(tmp_path)
    assert exported.dtype == torch.float16
    assert mean_kl(exported(tokens).logits.float(), lm(tokens).logits.float()) <= MAX_KL
    with pytest.raises(ValueError, match="load it in float16"):
        sh_compile.export_onnx(transformed("llama"), tmp_path, dtype="float16")


def test_a_model_that_overflows_float16_is_refused(tmp_path):
    model = copy.deepcopy(original("llama", torch.bfloat16))
    model.model.embed_tokens.weight *= 1e7
    with pytest.raises(sh_compile.UnsupportedModelError, match="conversion to float16"):
        sh_compile.export_onnx(sh_compile.transform(model, 24), tmp_path, dtype="float16")


def test_experts_are_multiplied_where_they_lie(export_of, tmp_path):
    export_of("mixtral", tmp_path)
    lm = transformed("mixtral")
    assert (
        mean_kl(*(assert_rows_independent(m, 60) for m in (sh_compile.load(tmp_path), lm)))
        <= MAX_KL
    )
    weights = ir.load(tmp_path / "model.onnx").graph.initializers.values()
    assert operators(tmp_path)["MatMul"] and not [
        w for w in weights if len(w.shape) == 3 and w.shape[0] > 1
    ]


@pytest.mark.parametrize("name", ["qwen3_5_text", "bamba"])
def test_a_hybrid_reads_a_chunk_at_a_step(name, export_of, tmp_path):
    export_of(name, tmp_path)
    lm = transformed(name)
    assert (
        mean_kl(*(assert_rows_independent(m, 60) for m in (sh_compile.load(tmp_path), lm)))
        <= MAX_KL
    )
    step = json.loads((tmp_path / "manifest.json").read_text())["step"]
    assert operators(tmp_path)["Scan"] and (step["max_tokens"], step["varies"]) == (4, True)
    graph = ir.load(tmp_path / "model.onnx").graph
    assert "ScatterND" in {node.op_type for node in graph.all_nodes() if node.graph is not graph}


def test_a_large_budget_loops_and_keeps_the_same_tokens(monkeypatch, tmp_path):
    tokens = random_ids(1, 130)
    expected = transformed("rotary", 100)(tokens)
    monkeypatch.setattr(merge, "BLOCK", 3)
    sh_compile.export_onnx(lm := transformed("rotary", 100), tmp_path)
    for model in (lm, sh_compile.load(tmp_path)):
        assert torch.equal(model(tokens).cache.positions(1), expected.cache.positions(1))

    def nodes(budget):
        layout = transformed("rotary", budget).engine.layout
        model = convert_eviction(eviction_kinds(layout)[0, True], layout.groups[0], merge.Merge())
        return len(list(model.graph.all_nodes()))

    assert nodes(480) < 1.1 * nodes(96)


def optimised(folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(folder / "model.onnx", options)
    (folder / "optimised.onnx").replace(folder / "model.onnx")


def test_a_modified_folder_opens_on_request(export_of, tmp_path):
    export_of("llama", tmp_path)
    lm = transformed("llama")
    optimised(tmp_path)
    with pytest.raises(ValueError, match="modified=True"):
        sh_compile.load_onnx(tmp_path)
    changed = sh_compile.load_onnx(tmp_path, modified=True)
    tokens = random_ids(2, 60)
    assert mean_kl(changed(tokens).logits, lm(tokens).logits) <= MAX_KL
    assert "g0_keys" in changed.engine.runner.graph.in_place
    with pytest.raises(ValueError, match="another model"):
        changed(tokens, cache=lm(tokens).cache)


def test_aliasing_that_a_change_has_broken_is_turned_off(export_of, tmp_path):
    export_of("llama", tmp_path)
    lm = transformed("llama")
    model = onnx.load(path := tmp_path / "model.onnx")
    (writer,) = (node for node in model.graph.node if "new_g0_keys" in node.output)
    writer.input[0] = "copy"
    model.graph.node.insert(0, onnx.helper.make_node("Identity", ["g0_keys"], ["copy"]))
    onnx.save(model, path)
    session = sh_compile.Session(tmp_path, modified=True)
    ids = random_ids(1, 40)
    assert "g0_keys" not in (safe := session.engine.runner.graph.in_place) and "g0_values" in safe
    assert session.generate(ids, 9) == lm.generate(ids, max_new_tokens=9)[:, 40:].tolist()

    model.graph.output.pop()
    onnx.save(model, path)
    with pytest.raises(ValueError, match="must keep its inputs and outputs"):
        sh_compile.Session(tmp_path, modified=True)
