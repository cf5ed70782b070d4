"""Files that released versions wrote must open in every later one. Never rewrite them."""

import functools
import json
import operator
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sh_compile
from sh_compile import Plan
from .. import plain
from ..models import transformed
from ..promises import INPUTS_QUANTIZED, MAX_KL, mean_kl, random_ids

STORED = Path(__file__).parents[1] / "stored"
VERSIONS = sorted(STORED.glob("version-*"))


@pytest.mark.parametrize("back_end", ["torch", "onnx"])
@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_plan_export_and_cache_go_on_as_they_did(folder, back_end):
    if back_end == "onnx":
        lm = sh_compile.load_onnx(folder / "export")
    else:
        model = plain.rotary(layers=1)
        safetensors.torch.load_model(model, folder / "weights.safetensors")
        lm = sh_compile.transform(model, folder / "plan.json", kv_bits=4, backend="eager")
    then = safetensors.torch.load_file(folder / "continuation.safetensors")
    cache = lm.load_cache(folder / "cache.safetensors")
    assert mean_kl(lm(then["tokens"], cache=cache).logits, then["logits"]) <= MAX_KL
    if "text" in then:
        assert [each.ids.array[:100].tolist() for each in cache.sequences] == then["text"].tolist()
        assert [each.pinned for each in cache.sequences] == [6, 0] and all(cache.recalled)


def test_this_release_writes_the_headers_that_the_first_wrote(tmp_path):
    folder = VERSIONS[0]
    model = plain.rotary(layers=1)
    safetensors.torch.load_model(model, folder / "weights.safetensors")
    lm = sh_compile.transform(model, folder / "plan.json", kv_bits=4, backend="eager", recall=False)
    Plan.load(folder / "plan.json").save(tmp_path / "plan.json")
    lm.load_cache(folder / "cache.safetensors").save(tmp_path / "cache.safetensors")
    sh_compile.export_onnx(lm, tmp_path / "export")

    def headers(folder):
        manifest = json.loads((folder / "export" / "manifest.json").read_text())
        manifest["files"] = list(manifest["files"])  # their sizes are the exporter's business
        manifest["step"]["outputs"].sort(key=lambda spec: spec["name"])
        with safetensors.safe_open(folder / "cache.safetensors", "pt") as cache:
            header = cache.metadata()
        found = manifest, header, json.loads((folder / "plan.json").read_text())
        optional = "checksum", "checksums", "value_checksums", "behaviour"  # and added since
        return [{k: v for k, v in fields.items() if k not in optional} for fields in found]

    assert headers(tmp_path) == headers(folder)


@pytest.mark.parametrize("place", ["step.max_tokens", "layout.stores.0.heads", "report.vocab_size"])
def test_a_field_that_is_missing_is_named(place, tmp_path):
    folder = shutil.copytree(VERSIONS[0] / "export", tmp_path / "export")
    *path, last = (int(key) if key.isdigit() else key for key in place.split("."))
    manifest = json.loads((folder / "manifest.json").read_text())
    del functools.reduce(operator.getitem, path, manifest)[last]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=f"manifest.json is damaged: {place}"):
        sh_compile.load_onnx(folder)


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "recall"])
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    lm = transformed("rotary", kv_bits=8, recall=request.param)
    sh_compile.export_onnx(lm, folder / "export")
    lm(random_ids(2, 50)).cache.save(folder / "cache")
    return lm, folder


def test_a_cache_replaces_only_a_cache(written, tmp_path):
    cache = written[0].new_cache()
    for _ in range(2):
        cache.save(tmp_path / "cache")
    weights = shutil.copyfile(VERSIONS[0] / "weights.safetensors", tmp_path / "weights")
    with pytest.raises(ValueError, match="it is not a saved cache"):
        cache.save(weights)
    assert weights.read_bytes() == (VERSIONS[0] / "weights.safetensors").read_bytes()


def flipped(path, place, bit):
    data = bytearray(path.read_bytes())
    data[int(place * (len(data) - 1))] ^= 1 << bit
    return data


@settings(max_examples=300)
@given(st.floats(0, 1), st.integers(0, 7))
def test_a_flipped_bit_in_a_cache_is_refused_or_harmless(written, place, bit):
    lm, folder = written
    (folder / "damaged").write_bytes(flipped(folder / "cache", place, bit))
    try:
        loaded, whole = (lm.load_cache(folder / name) for name in ("damaged", "cache"))
    except ValueError as error:
        assert str(folder / "damaged") in str(error)
    else:
        assert loaded.sequences == whole.sequences
        assert all(torch.equal(x, whole.state[name]) for name, x in loaded.state.items())


@given(st.sampled_from(["model.onnx", "model.onnx.data", "evict_1.onnx"]), st.floats(0, 1))
def test_a_flipped_bit_in_an_export_is_refused(written, tmp_path_factory, name, place):
    folder = shutil.copytree(written[1] / "export", tmp_path_factory.mktemp("copy") / "export")
    (folder / name).write_bytes(flipped(folder / name, place, 0))
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        sh_compile.load_onnx(folder)


def test_a_plan_may_be_rewritten_but_not_damaged(tmp_path):
    Plan([[20, 20]], 4).save(path := tmp_path / "plan.json")
    path.write_text(path.read_text().replace("20", "24", 1))
    with pytest.raises(ValueError, match="checksum"):
        Plan.load(path)
    path.write_text(json.dumps(json.loads(path.read_text())))
    assert Plan.load(path) == Plan([[24, 20]], 4)


def test_the_stored_logit_fingerprint_still_matches():
    model = plain.rotary(layers=1)
    safetensors.torch.load_model(model, VERSIONS[1] / "weights.safetensors")
    now = sh_compile.transform(model, 24, backend="eager").engine.weights.behaviour()
    assert now.is_like(sh_compile.load_onnx(VERSIONS[1] / "export").engine.weights.behaviour())


def test_a_stored_model_goes_on_as_it_did():
    lm = sh_compile.load(STORED / "model-1", backend="eager")
    then = safetensors.torch.load_file(VERSIONS[1] / "continuation.safetensors")
    cache = lm.load_cache(VERSIONS[1] / "cache.safetensors")
    assert mean_kl(lm(then["tokens"], cache=cache).logits, then["logits"]) <= MAX_KL


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_stored_quantized_weights_mean_what_they_did(backend):
    """Its graph names the native operators, so their arguments are a part of the format."""
    lm = sh_compile.load(STORED / "model-1-rounded", backend=backend)
    then = safetensors.torch.load_file(STORED / "model-1-rounded.safetensors")
    assert mean_kl(lm(then["tokens"]).logits, then["logits"]) <= INPUTS_QUANTIZED


def test_a_cache_of_plainly_rounded_weights_goes_on_with_balanced_ones():
    model = plain.rotary(layers=1)
    safetensors.torch.load_model(model, VERSIONS[1] / "weights.safetensors")
    path = STORED / "cache-2-rounded.safetensors"  # of the first 16 tokens, at 4 bits
    tokens = torch.arange(1, 25)[None]
    lm = sh_compile.transform(model, 24, weight_bits=4, backend="eager")
    logits = lm(tokens[:, 16:], cache=lm.load_cache(path)).logits
    expected = model(tokens)[:, 16:]
    assert mean_kl(logits, expected) <= 2 * mean_kl(lm(tokens).logits[:, 16:], expected)
    with pytest.raises(ValueError, match="another model"):
        sh_compile.transform(model, 24, weight_bits=8, backend="eager").load_cache(path)

    behaviour = lm.engine.weights.behaviour()
    unlike = behaviour._replace(logits=behaviour.logits[::-1])
    assert not lm.engine.weights.match(lm.engine.weights.fingerprint().split(",")[0], unlike)
