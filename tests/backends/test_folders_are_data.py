"""A folder can name tensor operations and its own files, and nothing else."""

import json
import shutil
from pathlib import Path

import onnx
import pytest
import torch

import sh_compile
from sh_compile.backends.onnx.subgraphs.nesting import load_nesting
from sh_compile.backends.torch.saved import operations
from sh_compile.backends.torch.saved.graphs import read_graph
from sh_compile.layout.formats.torch_manifest import StoredNode

STORED = Path(__file__).parents[1] / "stored"
X = {"node": 0}


def graph_of(op, args, kwargs=None, **options):
    nodes = [
        StoredNode(op="input"),
        StoredNode(op=op, args=args, kwargs=kwargs or {}),
        StoredNode(op="output", args=[{"node": 1}]),
    ]
    return read_graph(nodes, {}, torch.device("cpu"), **options)


def test_a_graph_of_tensor_operations_is_read():
    graph = graph_of("aten.div.Tensor_mode", [X, 2], {"rounding_mode": "floor"})
    assert graph(torch.tensor(7)) == 3
    assert graph_of("aten.to.dtype", [X, {"torch": "int8"}])(torch.ones(1)).dtype == torch.int8


@pytest.mark.parametrize(
    ("op", "args", "kwargs"),
    [
        ("math.sqrt", [4], {}),
        ("aten.add", [X, X], {}),
        ("aten.add.Tensor.__class__", [], {}),
        ("aten.from_file.default", ["notes"], {}),
        ("aten.save.default", [X, "notes"], {}),
        ("aten._print.default", ["hello"], {}),
        ("aten.manual_seed.default", [1], {}),
        ("aten.set_grad_enabled.default", [True], {}),
        ("aten.set_.source_Storage", [X, X], {}),
        ("aten.add.Tensor", [X, X], {"other_name": 1}),
        ("aten.gelu.default", [X], {"approximate": 'a"b'}),
        ("aten.to.dtype", [X, {"torch": "sqrt"}], {}),
        ("call", [X], {}),
        ("mul", ["text", 2], {}),
        ("sh_compile.budgeted_attention.default", [], {"score": "manual_seed(key)"}),
        ("sh_compile.budgeted_attention.default", [], {"score": "random.seed()"}),
    ],
)
def test_anything_else_is_refused_before_it_runs(op, args, kwargs):
    with pytest.raises(ValueError, match=r"is not a|take"):
        graph_of(op, args, kwargs, calls_blocks=True)


def test_every_pointwise_operator_and_each_of_ours_can_be_stored():
    names = torch._C._dispatch_get_all_op_names()
    checked = 0
    for name in (name for name in names if name.startswith(("aten::", "sh_compile::"))):
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        found = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        if namespace == "sh_compile" or {torch.Tag.pointwise, torch.Tag.core} & {*found.tags}:
            assert operations.computes_tensors(found), name
            checked += 1
    assert checked > 400


def rewritten(source, folder, change):
    shutil.copytree(STORED / source, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize("name", ["../model.onnx", "/model.onnx", "a\\..\\..\\b", "C:b"])
@pytest.mark.parametrize(
    "put",
    [
        lambda manifest, name: manifest["step"].update(file=name),
        lambda manifest, name: manifest["evictions"][0].update(later=name),
        lambda manifest, name: manifest["files"].update({name: 0}),
    ],
)
def test_a_manifest_names_no_file_outside_its_folder(put, name, tmp_path):
    folder = rewritten("version-2/export", tmp_path / "export", lambda m: put(m, name))
    with pytest.raises(ValueError, match="not a file within the folder"):
        sh_compile.load(folder)


def test_a_graph_reads_no_weights_outside_its_folder(tmp_path):
    folder = shutil.copytree(STORED / "version-2" / "export", tmp_path / "export")
    shutil.copy(folder / "model.onnx.data", tmp_path / "outside.data")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = "../outside.data"
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["files"]["model.onnx"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="ONNX Runtime cannot load"):
        sh_compile.load(folder)


def test_a_folder_chooses_no_back_end_for_debugging(tmp_path):
    name = "dynamo_minifier_backend"
    folder = rewritten("model-1", tmp_path / "saved", lambda m: m.update(backend=name))
    with pytest.raises(ValueError, match="give backend="):
        sh_compile.load(folder)


def test_a_config_names_no_kernel_on_the_hub(tmp_path):
    folder = shutil.copytree(STORED / "fronts" / "towers-saved", tmp_path / "saved")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["_attn_implementation_internal"] = "someone/kernel"
    (folder / "config.json").write_text(json.dumps(config))
    sh_compile.accept_edits(folder)
    with pytest.raises(ValueError, match="asks for the code of someone/kernel"):
        sh_compile.load(folder)


@pytest.mark.parametrize(
    ("kind", "context"),
    [
        ("collections.defaultdict", '{"default_factory_module": "this"}'),
        ("builtins.dict", '[{"__enum__": true, "fqn": "this:s", "name": "a"}]'),
    ],
)
def test_the_nesting_of_outputs_imports_nothing(kind, context):
    with pytest.raises(ValueError, match="plain"):
        load_nesting(json.dumps([1, {"type": kind, "context": context, "children_spec": []}]))
