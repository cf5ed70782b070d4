"""Saved folders, against the models that they were saved from."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import sh_compile
from sh_compile import Plan
from sh_compile.backends.torch import evictor
from sh_compile.backends.torch.saved import graphs, reading
from sh_compile.backends.torch.saved import native as compiling
from sh_compile.cli import main
from sh_compile.policies import Policy
from ... import plain, zoo
from ...models import transformed
from ...promises import MAX_KL, assert_close, assert_rows_independent, mean_kl, random_ids


@pytest.fixture(scope="module", autouse=True)
def _own_records_of_builds(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@dataclass(frozen=True)
class Peaks(Policy):
    def votes(self, probabilities, queries):
        return probabilities.square()

    def importance(self, slots):
        return slots.tally[..., 0]


CASES = {
    "own policy": ("nano", {"policy": Peaks()}),
    "plan, 4 bits": ("rotary", {"budget": Plan([[20, 28], [32, 24]], 4), "kv_bits": 4}),
    "recall": ("llama", {"budget": 60, "recall": True}),
    "hybrid": ("lfm2", {}),
    "experts, sinks and a ring": ("gpt_oss", {}),
}


SLOW = "plan, 4 bits", "experts, sinks and a ring"


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c in SLOW)) for c in CASES]
)
def test_a_folder_that_is_moved_gives_what_the_model_gave(case, tmp_path):
    name, settings = CASES[case]
    (lm := transformed(name, **settings)).save_pretrained(tmp_path / "saved")
    loaded = sh_compile.load((tmp_path / "saved").rename(tmp_path / "moved"))
    tokens = random_ids(2, 96)
    assert mean_kl(assert_rows_independent(loaded, 96), assert_rows_independent(lm, 96)) <= MAX_KL
    assert torch.equal(*(m.generate(tokens, max_new_tokens=5, pin=2) for m in (loaded, lm)))
    assert loaded.report == lm.report
    assert loaded(tokens, cache=lm(tokens[:, :9]).cache).cache.seen == [105, 105]


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    model = zoo.build("llama", num_hidden_layers=3)
    folder = tmp_path_factory.mktemp("native")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evictor, "SLOTS_TO_COMPILE", 0)
        sh_compile.transform(model, 80).save_pretrained(folder)
    return sh_compile.transform(model, 80, backend="eager"), folder


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2, 7, 30])
def test_native_code_takes_any_size(native, rows):
    eager = native[0]
    lm = sh_compile.load(native[1])
    tokens = random_ids(rows, 130)
    cache = lm.new_cache(rows)
    calls = tokens.split([2, 1, 70, 1, 45, *[1] * 11], 1)
    ours = torch.cat([lm(x, cache=cache).logits for x in calls], 1)
    expected = eager(tokens).logits
    assert_close(ours[:, :80], expected[:, :80])
    assert mean_kl(ours, expected) <= MAX_KL and lm.engine.runner.evict.compiled


def test_native_code_runs_without_a_compiler_if_it_is_trusted_and_for_this_machine(
    tmp_path, monkeypatch
):
    # To save time, the code for any step serves all kinds.
    monkeypatch.setattr(compiling, "KINDS", {"any": compiling.KINDS["any"]})
    monkeypatch.setattr(compiling, "LARGEST_BATCH", 0)
    model = plain.rotary(layers=1)
    folder = tmp_path / "saved"
    tokens = random_ids(1, 20)
    sh_compile.transform(model, 24).save_pretrained(folder)
    script = (
        "import sys, torch, sh_compile; lm = sh_compile.load(sys.argv[1]); "
        "sh_compile.backends.torch.saved.native.LARGEST_BATCH = 0; "
        f"print(lm.generate(torch.tensor({tokens.tolist()}), max_new_tokens=9).tolist())"
    )
    (empty := tmp_path / "empty").mkdir()
    bare = os.environ | {"PATH": str(empty), "TORCHINDUCTOR_CACHE_DIR": str(empty)}
    out = subprocess.check_output([sys.executable, "-c", script, folder], env=bare)
    expected = sh_compile.transform(model, 24, backend="eager").generate(tokens, max_new_tokens=9)
    assert json.loads(out) == expected.tolist() and not list(empty.iterdir())

    def is_native(folder, **options):
        return isinstance(sh_compile.load(folder, **options).engine.runner, compiling.NativeRunner)

    assert is_native(shutil.copytree(folder, tmp_path / "copy"))
    (tmp_path / "copy" / "native" / "planted.json").write_text("{}")
    with pytest.warns(UserWarning, match="not built by you"):
        assert not is_native(tmp_path / "copy")
    records = Path(os.environ["XDG_CACHE_HOME"], "sh_compile", "built")
    records.chmod(0o777)
    with pytest.warns(UserWarning, match="not built by you"):
        assert not is_native(folder)
    records.chmod(0o700)

    with monkeypatch.context() as another_user:
        another_user.setenv("XDG_CACHE_HOME", str(empty))
        assert is_native(folder, trust_native=True)
        another_user.setattr(reading, "cpp_compiler", lambda: None)
        with pytest.warns(UserWarning, match="trust_native=True.* uncompiled"):
            lm = sh_compile.load(folder)
        assert lm.engine.runner.backend == "eager"
        assert torch.equal(lm.generate(tokens, max_new_tokens=9), expected)

    monkeypatch.setattr(torch, "__version__", "9.0.0")
    with pytest.warns(UserWarning, match="another torch .* not 9.* compiled again"):
        assert_close(sh_compile.load(folder)(tokens).logits, model(tokens))


@pytest.fixture(scope="module")
def saved(folder_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    assert main(["save", str(folder_model), "--budget=32", "--backend=eager", f"-o{folder}"]) == 0
    return folder


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_stored_graph_can_be_compiled_and_saved_again(saved, backend, tmp_path):
    lm = sh_compile.load(saved, backend=backend)
    tokens = random_ids(2, 150)
    expected = sh_compile.load(saved).generate(tokens, max_new_tokens=3)
    assert torch.equal(lm.generate(tokens, max_new_tokens=3), expected)
    lm.save_pretrained(tmp_path)
    assert torch.equal(
        sh_compile.load(tmp_path, backend="eager").generate(tokens, max_new_tokens=3), expected
    )
    assert (tmp_path / "tokenizer.json").exists()


def test_the_command_generates_from_it(saved, folder_model, capsys):
    def text(*source):
        assert main(["generate", *map(str, source), "--prompt", "The ferry " * 9]) == 0
        return capsys.readouterr().out

    assert text(saved) == text(folder_model, "--budget=32", "--backend=eager")
    assert main(["generate", str(saved), "--prompt=a", "--budget=64"]) == 1
    with pytest.raises(ValueError, match=r"sh_compile\.load"):
        sh_compile.load_onnx(saved)


@pytest.mark.parametrize("name", ["graphs.json", "weights.safetensors"])
def test_damage_is_named(saved, name, tmp_path):
    path = shutil.copytree(saved, tmp_path / "copy") / name
    data = bytearray(path.read_bytes())
    data[data.index(b"1", len(data) // 2)] ^= 2
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        sh_compile.load(path.parent)


def test_a_folder_that_is_wrong_is_refused_and_nothing_is_left(monkeypatch, tmp_path):
    find = graphs.find_operation

    def mistaken(name, args, kwargs):
        return find(name.replace("gelu", "silu"), args, kwargs)

    monkeypatch.setattr(graphs, "find_operation", mistaken)
    with pytest.raises(sh_compile.UnsupportedModelError, match="logits differ"):
        transformed("nano").save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_tied_weights_are_stored_once(tmp_path):
    model = zoo.build("llama", tie_word_embeddings=True, vocab_size=20_000, num_hidden_layers=1)
    sh_compile.transform(model, 24, backend="eager").save_pretrained(tmp_path)
    size = (tmp_path / "weights.safetensors").stat().st_size
    assert size < 1.1 * sum(p.nbytes for p in model.parameters())
