"""The export folder, its graphs and the runner."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import sh_compile
from sh_compile import Plan
from sh_compile.backends.onnx.export.convert import convert_step
from sh_compile.backends.onnx.export.rules import RULES
from sh_compile.backends.onnx.run.aliasing import find_hazard
from sh_compile.testing import assert_parity
from ... import plain, zoo
from ...models import original, transformed
from ...promises import MAX_KL, assert_rows_independent, mean_kl, random_ids
from .cuda_kernels import copied_between_devices, without_a_kernel

CASES = {
    "merge": ("llama", {}),
    "scissorhands": ("nano", {"policy": "scissorhands"}),
    "h2o, 8 bits": ("rotary", {"policy": "h2o", "kv_bits": 8}),
    "window": ("gpt2", {"policy": "window"}),
    "plan, 4 bits": ("rotary", {"budget": Plan([[20, 28], [32, 24]], 4), "kv_bits": 4}),
    "ring, 4 bits": ("gemma2", {"kv_bits": 4}),
    "float16": ("llama", {"dtype": torch.float16}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    name, settings = CASES[request.param]
    lm = transformed(name, **settings)
    folder = tmp_path_factory.mktemp("export")
    sh_compile.export_onnx(lm, folder)
    return original(name, lm.dtype), lm, folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    sh_compile.export_onnx(transformed("rotary"), folder := tmp_path_factory.mktemp("export"))
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "moved")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_graphs_are_valid_standard_and_have_cuda_kernels(case):
    manifest = json.loads((case[2] / "manifest.json").read_text())
    evictions = {entry[when] for entry in manifest["evictions"] for when in ("first", "later")}
    files = {manifest["step"]["file"], *evictions}
    assert len(files) >= 3 and files == {path.name for path in case[2].glob("*.onnx")}
    for file in files:
        onnx.checker.check_model(case[2] / file, full_check=True)
        model = onnx.load(case[2] / file)
        assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
        assert {node.domain for node in model.graph.node} == {""} and not model.functions
        assert without_a_kernel(model) == copied_between_devices(model) == set()


def test_the_kernel_check_can_fail():
    text = """<ir_version: 8, opset_import: ["" : 18]>
        g (int64[3] x, bool[3] c) => (int64[1] y, bool[3] z) { y = ArgMin(x) z = Where(c, c, c) }"""
    assert without_a_kernel(onnx.parser.parse_model(text)) == {
        ("ArgMin", "INT64"),
        ("Where", "BOOL"),
    }


def test_the_check_for_copies_can_fail():
    text = """<ir_version: 8, opset_import: ["" : 18]>
        g (int64[n] x) => (int64[n] y, int64[n] z) { n = Shape(x) y = Sub(x, n) z = Tile(x, x) }"""
    assert copied_between_devices(onnx.parser.parse_model(text)) == {"Sub", "Tile"}


def test_both_back_ends_agree(case):
    model, lm, folder = case
    exported = sh_compile.load_onnx(folder)
    if lm.report.kv_bits is None:
        assert_parity(model, exported)
    if lm.dtype == torch.float32:
        assert mean_kl(*(assert_rows_independent(m, 120) for m in (exported, lm))) <= MAX_KL
    else:  # in 16 bits near ties are common, so the two keep other tokens, and must be as good
        tokens = random_ids(8, 120)
        ours, theirs = (mean_kl(m(tokens).logits, model(tokens).logits) for m in (exported, lm))
        assert ours == pytest.approx(theirs, rel=0.1)
    assert exported.report == lm.report


def test_a_cache_moves_between_the_back_ends(exported, tmp_path):
    lm = transformed("rotary")
    ort_lm = sh_compile.load_onnx(exported)
    tokens = random_ids(1, 90)
    lm(tokens[:, :60]).cache.save(tmp_path / "cache")
    logits = ort_lm(tokens[:, 60:], cache=ort_lm.load_cache(tmp_path / "cache")).logits
    assert mean_kl(logits, lm(tokens).logits[:, 60:]) <= MAX_KL


def test_a_run_without_binding_gives_the_same_result(exported):
    lm = sh_compile.load_onnx(exported)
    tokens = random_ids(2, 20)
    cache = lm(tokens[:, :17]).cache
    session = onnxruntime.InferenceSession(exported / "model.onnx")
    given = {name: x.numpy().copy() for name, x in cache.state.items()}
    given |= {"tokens": tokens[:, 17:], "seen": [17, 17], "count": [3, 3], "pick": range(6)}
    logits, *state = session.run(
        None, {i.name: np.asarray(given[i.name]) for i in session.get_inputs()}
    )
    np.testing.assert_array_equal(logits, lm(tokens[:, 17:], cache=cache).logits.flatten(0, 1))
    for output, new in zip(session.get_outputs()[1:], state, strict=True):
        np.testing.assert_array_equal(new, cache.state[output.name.removeprefix("new_")])


def test_the_structure_of_the_step(exported):
    graph = ir.load(exported / "model.onnx").graph
    operators = Counter(node.op_type for node in graph)
    assert (operators["ScatterND"], operators["Softmax"], operators["TopK"]) == (4, 2, 0)
    for value in graph.outputs:
        if value.name.endswith(("keys", "values")):
            scatter = value.producer()
            assert (scatter.op_type, f"new_{scatter.inputs[0].name}") == ("ScatterND", value.name)
    step = json.loads((exported / "manifest.json").read_text())["step"]
    assert step["inputs"][0] == {"name": "tokens", "dtype": "int64", "shape": ["batch", "tokens"]}
    assert step["in_place"] == [f"g{i}_{x}" for i in "01" for x in ("keys", "values", "tally")]
    assert "TopK" in {node.op_type for node in ir.load(exported / "evict_0.onnx").graph}


def test_the_models_own_transposes_cancel():
    lm = transformed("llama")
    operators = Counter(
        node.op_type for node in convert_step(lm.graph_module, lm.engine.layout).graph
    )
    # What is left groups a site's queries, turns its keys for the matmul, and ungroups its output.
    assert operators["Transpose"] == 3 * len(lm.report.sites)


@pytest.mark.parametrize(
    ("body", "hazard"),
    [
        ("new = ScatterND(old, at, x) y = Neg(new)", None),
        ("y = Neg(old) z = GatherND(y, at) new = ScatterND(old, at, z)", None),
        ("y = Neg(old) new = ScatterND(old, at, x)", "Neg .*may read old after"),
        ("t = Identity(old) y = Neg(t) new = ScatterND(old, at, x)", "Neg .*may read old after"),
        ("t = ScatterND(old, at, x) new = Identity(t) y = Neg(t)", "through a view"),
        ("t = Identity(old) new = ScatterND(t, at, x) y = Neg(new)", "does not read old directly"),
        ("y = Identity(old) new = ScatterND(old, at, x)", "hands out the old contents"),
        ("new = Softmax(old) y = Neg(new)", "would overwrite old"),
    ],
)
def test_the_proof_of_safe_aliasing(body, hazard):
    header = "g (float[4] old, int64[1,1] at, float[1] x) => (float[4] new, float[4] y)"
    model = ir.from_onnx_text(f'<ir_version: 8, opset_import: ["" : 18]> {header} {{ {body} }}')
    found = find_hazard(model.graph, "old", "new")
    assert (found is None) == (hazard is None)
    assert hazard is None or re.search(hazard, found)


def test_tied_weights_are_stored_once(tmp_path):
    model = zoo.build("llama", tie_word_embeddings=True, vocab_size=20_000)
    sh_compile.export_onnx(sh_compile.transform(model, 24, backend="eager", repack=True), tmp_path)
    # Recall's table has 64 bytes a word, which is a quarter of this narrow model's embedding.
    size = sum(len(data) for path, data in contents(tmp_path).items() if path.suffix != ".bin")
    assert size < 1.1 * sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_failed_export_leaves_nothing_and_damages_nothing(folder, monkeypatch, error):
    def fail(*arguments):
        raise error

    before = contents(folder.parent)
    monkeypatch.setattr("sh_compile.verify.Expected.verify", fail)
    for target in (folder, folder.with_name("new")):
        with pytest.raises(error):
            sh_compile.export_onnx(transformed("nano"), target)
    assert contents(folder.parent) == before and list(folder.parent.iterdir()) == [folder]


def test_an_earlier_export_is_replaced_unless_it_holds_other_files(folder):
    sh_compile.export_onnx(transformed("rotary", 30), folder)
    assert sh_compile.load_onnx(folder).report.sites[0].slots == (30, 30)
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(ValueError, match=r"other files, such as notes\.txt"):
        sh_compile.export_onnx(transformed("rotary"), folder)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["manifest.json", "model.onnx", "model.onnx.data", "evict_1.onnx"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        sh_compile.load_onnx(folder)
    (folder / name).unlink()
    with pytest.raises(ValueError, match=f"{name}( is missing|: No such file)"):
        sh_compile.load_onnx(folder)


def test_a_newer_format_is_named(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"manifest\.json has the newer format version 99"):
        sh_compile.load_onnx(folder)


def test_a_missing_provider_is_an_error(exported):
    with pytest.raises(ValueError, match="NoSuchExecutionProvider is not available"):
        sh_compile.load_onnx(exported, ["NoSuchExecutionProvider", "CPUExecutionProvider"])


def test_what_onnx_lacks_is_refused(tmp_path):
    with pytest.raises(ValueError, match="float64"):
        sh_compile.export_onnx(transformed("rotary", dtype=torch.float64), tmp_path / "a")
    lm = sh_compile.transform(plain.Decoder(before=torch.lgamma, layers=1), 24, backend="eager")
    with pytest.raises(sh_compile.UnsupportedModelError, match="lgamma"):
        sh_compile.export_onnx(lm, tmp_path / "b")
    assert not list(tmp_path.iterdir())


def test_optimum(folder_model, tmp_path):
    from optimum.modeling_base import OptimizedModel

    from sh_compile.optimum import ShCompileModelForCausalLM

    first = ShCompileModelForCausalLM.from_pretrained(
        folder_model, export=True, budget=24, revision="main", local_files_only=True
    )
    first.save_pretrained(tmp_path / "saved")
    second = ShCompileModelForCausalLM.from_pretrained(tmp_path / "saved")
    tokens = random_ids(1, 60)
    assert isinstance(second, OptimizedModel) and (tmp_path / "saved" / "tokenizer.json").exists()
    assert torch.equal(first(tokens).logits, second(tokens).logits)
    assert torch.equal(*(m.generate(tokens, max_new_tokens=5) for m in (first, second)))

    # As the hub's client keeps a repository, which is all that it needs with local_files_only.
    shutil.copytree(tmp_path / "saved", tmp_path / "models--some--one" / "snapshots" / ("a" * 40))
    hub = {"revision": "a" * 40, "local_files_only": True, "cache_dir": tmp_path}
    third = ShCompileModelForCausalLM.from_pretrained("some/one", **hub)
    assert torch.equal(first(tokens).logits, third(tokens).logits)
    with pytest.raises(ValueError, match="export=True"):
        ShCompileModelForCausalLM.from_pretrained("some/other", **hub)


@pytest.mark.parametrize(
    ("operation", "wrong", "cause"),
    [
        ("gelu", lambda t, out, x, _: t("Relu", x), "logits differ"),
        ("amin", RULES["amax"], "evicts other tokens"),
        ("gelu", lambda t, out, x, _: t("Gelu", x), "ONNX Runtime cannot load"),
    ],
)
def test_an_export_that_is_wrong_is_refused(operation, wrong, cause, monkeypatch, tmp_path):
    monkeypatch.setitem(RULES, operation, wrong)
    with pytest.raises(sh_compile.UnsupportedModelError, match=cause):
        sh_compile.export_onnx(transformed("rotary"), tmp_path / "export")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_an_export_is_the_same_with_and_without_repack(name):
    def nodes(repack):
        lm = sh_compile.transform(original(name), 24, backend="eager", repack=repack)
        return Counter(
            node.op_type for node in convert_step(lm.graph_module, lm.engine.layout).graph
        )

    assert nodes(repack=False) == nodes(repack=True)
    assert nodes(repack=False)["Gemm"] == 2 * 4 + 1
