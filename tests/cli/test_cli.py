"""The command line, in this process."""

import codecs
import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile.cli import main
from sh_compile.cli.text import read_text
from .. import models

STORY = Path(__file__).parents[2] / "examples" / "story.txt"
PROMPT = (
    "The [bold]ferry[/bold] crossed the río six times a day,\nand it had done so for years. " * 2
)
EAGER = ["--budget", 32, "--backend", "eager"]


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def lm(folder_model):
    return sh_compile.transform(models.pretrained(folder_model), 32, backend="eager")


@pytest.fixture(scope="module")
def exported(folder_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "[red]export"
    assert main(["export", str(folder_model), "--budget", "32", "-o", str(folder)]) == 0
    return folder


def continuation(lm, ids, count):
    return lm.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :].tolist()


def text_of(ids):
    return models.byte_tokenizer().decode(ids, skip_special_tokens=True)


def test_generate_prints_the_text_alone_and_then_a_summary(cli, lm, folder_model, exported):
    ids = models.byte_tokenizer().encode(PROMPT)
    expected, seen = text_of(continuation(lm, ids, 12)), len(ids) + 11
    kept = 32 - 5 + 1 + (seen - 33) % 5
    for source in ([folder_model, *EAGER], [exported]):
        out, err = cli("generate", *source, "--prompt", PROMPT, "--max-new-tokens", 12)
        assert out == f"{expected}\n"
        assert f"{seen} seen, {kept} kept, {seen - kept} evicted" in err and "full cache" in err
    assert f"Loading {exported}" in err


def test_a_seed_repeats_a_sample(cli, exported):
    def sample(seed):
        return cli("generate", exported, "--prompt", "a", "--temperature", 1, "--seed", seed).out

    assert sample(1) == sample(1) != sample(2)


def test_chat_carries_one_cache_through_the_turns(cli, exported, monkeypatch, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "chat")
    settings = json.loads((path := folder / "generation_config.json").read_text())
    tokenizer = models.byte_tokenizer()
    letters = tokenizer.encode("abcdefgh")
    settings["suppress_tokens"] = [i for i in range(257) if i not in letters]
    path.write_text(json.dumps(settings))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello there\n\nAnd then?\n"))
    out, err = cli("generate", folder, "--chat", "--max-new-tokens", 6)

    lm, history, replies = sh_compile.load_onnx(folder), [], []
    for turn in ("<user>Hello there\n<assistant>", "\n<user>And then?\n<assistant>"):
        history += tokenizer.encode(turn)
        history += (reply := continuation(lm, history, 6))
        replies.append(text_of(reply))
    assert out.splitlines() == replies
    assert "Reading 29 tokens" in err and "Reading 29 tokens" in err.split("\n", 2)[2]


ENCODED = {
    "UTF-8": PROMPT.encode(),
    "UTF-8 with a BOM": PROMPT.encode("utf-8-sig"),
    "UTF-16": PROMPT.encode("utf-16"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + PROMPT.encode("utf-16-be"),
    "UTF-16 without a BOM": PROMPT.encode("utf-16-le"),
    "UTF-16, big-endian, without a BOM": PROMPT.encode("utf-16-be"),
    "UTF-32": PROMPT.encode("utf-32"),
    "CRLF": PROMPT.replace("\n", "\r\n").encode(),
    "UTF-16 and CRLF": PROMPT.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", ENCODED)
def test_text_is_read_as_people_save_it(name, tmp_path, monkeypatch):
    (path := tmp_path / "prompt.txt").write_bytes(ENCODED[name])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(ENCODED[name])))
    assert read_text(str(path)) == read_text("-") == PROMPT


@given(
    st.text("“—Ā一😀é", max_size=3),
    st.text(st.characters(min_codepoint=33, max_codepoint=255), min_size=7),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
)
def test_the_first_character_does_not_decide_the_encoding(tmp_path_factory, first, rest, encoding):
    path = tmp_path_factory.mktemp("text") / "prompt.txt"
    path.write_bytes(f"{first}{rest}.".encode(encoding))
    assert read_text(str(path)) == f"{first}{rest}."


def test_a_prompt_file_is_the_prompt(cli, exported, tmp_path):
    (path := tmp_path / "prompt.txt").write_bytes(ENCODED["UTF-16 and CRLF"])
    given = (["--prompt-file", path], ["--prompt", PROMPT])
    assert len({cli("generate", exported, *prompt, "--max-new-tokens", 8) for prompt in given}) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [(PROMPT.encode("latin-1"), "not valid UTF-8 at byte"), (b"", "is empty"), (None, "No such")],
)
def test_an_unreadable_prompt_file_is_named(cli, exported, tmp_path, content, cause):
    path = tmp_path / "[bold]prompt.txt"
    if content is not None:
        path.write_bytes(content)
    out, err = cli("generate", exported, "--prompt-file", path, status=1)
    assert not out and cause in err and str(path) in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--budget", 0], "budget must be a positive integer"),
        (["--budget", "1.5"], "budget '1.5' is not"),
        (["--budget", 10**12], "lower the budget"),
        (["--policy", "lru"], "unknown policy"),
        (["--prompt", ""], "prompt is empty"),
        (["--device", "abacus"], "--device abacus"),
        (["--tensor-parallel"], "needs torchrun"),
    ],
)
def test_a_mistake_gets_one_line(cli, folder_model, arguments, cause):
    out, err = cli("generate", folder_model, "--prompt", "a", *arguments, status=1)
    assert not out and "Traceback" not in err
    assert err.splitlines()[-1].startswith("sh-compile: error: ") and cause in err.splitlines()[-1]


def test_a_wrong_model_id(cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    err = cli("generate", "no-such/model", "--prompt", "a", status=1).err
    assert "cannot load the model no-such/model" in err.splitlines()[-1]


def test_a_missing_extra_is_named(cli, folder_model, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "'onnx' extra" in cli("export", folder_model, "-o", tmp_path / "out", status=1).err


def test_pickled_weights_are_not_loaded(cli, folder_model, tmp_path):
    folder = shutil.copytree(folder_model, tmp_path / "pickled")
    torch.save(models.pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "safetensors" in cli("inspect", folder, status=1).err


def test_an_exports_settings_are_fixed(cli, exported):
    assert "--budget" in cli("generate", exported, "--prompt", "a", "--budget", 64, status=1).err


def test_inspect(cli, lm, folder_model, tmp_path):
    out = cli("inspect", folder_model, "--budget", 32, "--graph").out
    assert out.startswith(str(lm.report))
    before, after = out.split("# The graph after")
    assert "scaled_dot_product_attention(" in before and "track_importance(" in after

    more = ["--text", STORY, "--plot", tmp_path / "kept.png"]
    content = json.loads(cli("inspect", folder_model, "--budget", 32, "--json", *more).out)
    assert content["sites"][1]["module"] == "model.layers.1.self_attn"
    assert [0 < layer["ratio"] <= 1 for layer in content["persistence"]] == [True, True]
    assert (tmp_path / "kept.png").read_bytes().startswith(b"\x89PNG")


def test_calibrate_and_eval(cli, folder_model, exported, tmp_path):
    plan, results, plot = (tmp_path / name for name in ("plan.json", "results.json", "plot.svg"))
    text = ["--text", STORY, "--length", 160, "--passages", 2]
    cli("calibrate", folder_model, *text, "--budget", 32, "-o", plan)
    assert sh_compile.Plan.load(plan).mean == 32

    grid = ["--budget", f"32,{plan}", "--policy", "merge", "--kv-bits", "none,4", "--facts", 0]
    out = cli("eval", folder_model, *text, *grid, "--json", results, "--plot", plot).out
    full, *rows = json.loads(results.read_text())["results"]
    assert [(r["budget"], r["kv_bits"]) for r in rows] == [
        (budget, bits) for budget in ("32", str(plan)) for bits in (None, 4)
    ]
    assert full["cache_bytes"] > rows[0]["cache_bytes"] > rows[1]["cache_bytes"]
    assert f"{rows[0]['kl']['mean']:.3f} ± " in out and plot.exists()

    _, row = json.loads(cli("eval", exported, *text, "--facts", 0, "--json").out)["results"]
    assert row["kl"]["mean"] == pytest.approx(rows[0]["kl"]["mean"], rel=0.02)
