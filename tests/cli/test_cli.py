"""The command line, in this process."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import sh_compile
from sh_compile.cli import main
from sh_compile.cli.eval import RESULTS_FILE
from sh_compile.generation import pieces
from .. import models

STORY = Path(__file__).parents[2] / "examples" / "story.txt"
PROMPT = (
    "The [bold]ferry[/bold] crossed the río six times a day,\nand it had done so for years. " * 2
)
EAGER = ["--budget", 32, "--no-recall", "--backend", "eager"]


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def lm(folder_model):
    return sh_compile.transform(models.pretrained(folder_model), 32, backend="eager", recall=False)


@pytest.fixture(scope="module")
def exported(folder_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "[red]export"
    assert (
        main(["export", str(folder_model), "--budget", "32", "--no-recall", "-o", str(folder)]) == 0
    )
    return folder


def continuation(lm, ids, count):
    return lm.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :].tolist()


def text_of(ids):
    return models.byte_tokenizer().decode(ids, skip_special_tokens=True)


def test_generate_prints_the_text_alone_and_then_a_summary(cli, lm, folder_model, exported):
    ids = models.byte_tokenizer().encode(PROMPT)
    expected = text_of(continuation(lm, ids, 12))
    seen = len(ids) + 11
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
    cli("accept", folder)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello there\n\nAnd then?\n"))
    out, err = cli("generate", folder, "--chat", "--max-new-tokens", 6)

    lm = sh_compile.load_onnx(folder)
    history = []
    replies = []
    for turn in ("<user>Hello there\n<assistant>", "\n<user>And then?\n<assistant>"):
        history += tokenizer.encode(turn)
        history += (reply := continuation(lm, history, 6))
        replies.append(text_of(reply))
    assert out.splitlines() == replies
    assert "Prefilling 29 tokens" in err and "Prefilling 29 tokens" in err.split("\n", 2)[2]


@pytest.fixture(scope="module")
def recalling(folder_model, tmp_path_factory):
    """An export with recall, which writes only letters."""
    folder = tmp_path_factory.mktemp("cli") / "recalling"
    assert main(["export", str(folder_model), "--budget", "90", "-o", str(folder)]) == 0
    settings = json.loads((path := folder / "generation_config.json").read_text())
    letters = models.byte_tokenizer().encode("abcdefgh")
    path.write_text(json.dumps(settings | {"suppress_tokens": [*{*range(257)} - {*letters}]}))
    sh_compile.accept_edits(folder)
    return folder


def test_generate_says_what_it_recalled_or_that_facts_may_be_lost(
    cli, recalling, exported, monkeypatch
):
    prompt = ["--prompt-file", STORY, "--prompt", "a grey beard", "--max-new-tokens", 2]
    err = cli("generate", recalling, "--recall", *prompt).err
    start = STORY.read_text().index("grey beard")
    spans = re.findall(r"recalled tokens (\d+) to (\d+): ", err)
    assert any(int(a) <= start < int(b) for a, b in spans) and "may be lost" not in err
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello there, how are you today?\nAnd then?\n"))
    assert cli("generate", exported, "--chat", "--max-new-tokens", 2).err.count("may be lost") == 1
    assert "may be lost" not in cli("generate", exported, "--prompt", "a", *prompt[-2:]).err
    assert "--recall" in cli("generate", exported, "--recall", *prompt, status=1).err
    assert "--no-recall" in cli("generate", recalling, "--no-recall", *prompt, status=1).err


@pytest.mark.parametrize("recall", [True, False])
def test_a_chat_can_retry_and_edit_its_last_turn(cli, recalling, exported, recall, monkeypatch):
    def replies(*lines):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        folder = recalling if recall else exported
        return cli("generate", folder, "--chat", "--max-new-tokens", 8).out

    first = replies("Hello")
    kept = replies("Hello", "Why?")
    edited = replies("Hello", "And then?")
    assert kept != edited
    expected = kept + 2 * edited.removeprefix(first)
    assert replies("/retry", "Hello", "Why?", "/edit And then?", "/retry") == expected


def test_an_edit_keeps_the_prompt_file(cli, recalling, monkeypatch):
    def reply(prompt, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        given = "--prompt-file", STORY, "--prompt", prompt, "--max-new-tokens", 8
        return cli("generate", recalling, "--chat", *given).out

    assert reply("Who?", "/edit Why?") == reply("Who?") + reply("Why?")


@pytest.mark.parametrize(
    ("mode", "pinned"), [([], "Be brief.\n\n"), (["--chat"], "<system>Be brief.\n<user>")]
)
def test_the_system_prompt_is_pinned(cli, recalling, mode, pinned, monkeypatch):
    caches = []
    monkeypatch.setattr("sh_compile.cli.generate.summary", caches.append)
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    cli(
        "generate",
        recalling,
        *mode,
        "--system",
        "Be brief.",
        "--prompt",
        PROMPT,
        "--max-new-tokens",
        2,
    )
    (sequence,) = caches[0].sequences
    assert text_of(sequence.ids.array[: sequence.pinned].tolist()) == pinned
    cli("generate", recalling, *mode, "--system", PROMPT, "--prompt", "a", "--max-new-tokens", 2)
    assert len(pinned) < caches[1].sequences[0].pinned < len(PROMPT)  # as far as it fits


def test_a_prompt_file_is_the_prompt(cli, exported, tmp_path):
    (path := tmp_path / "prompt.txt").write_bytes(PROMPT.replace("\n", "\r\n").encode("utf-16"))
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
        (["--budget", "1.5"], "or a share up to 1.0"),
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
    out = cli("inspect", folder_model, "--budget", 32, "--no-recall", "--graph").out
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

    grid = [
        "--budget",
        f"32,{plan}",
        "--policy",
        "merge",
        "--kv-bits",
        "none,4",
        "--facts",
        0,
        "--no-recall",
    ]
    out = cli("eval", folder_model, *text, *grid, "--json", results, "--plot", plot).out
    full, *rows = json.loads(results.read_text())["results"]
    assert [(r["budget"], r["kv_bits"]) for r in rows] == [
        (budget, bits) for budget in ("32", str(plan)) for bits in (None, 4)
    ]
    assert RESULTS_FILE.matches(results)  # so that the next run may replace it
    assert full["cache_bytes"] > rows[0]["cache_bytes"] > rows[1]["cache_bytes"]
    assert f"{rows[0]['kl']['mean']:.3f} ± " in out and plot.exists()

    _, row = json.loads(cli("eval", exported, *text, "--facts", 0, "--json").out)["results"]
    assert row["kl"]["mean"] == pytest.approx(rows[0]["kl"]["mean"], rel=0.02)


def test_eval_takes_a_saved_folder(cli, lm, tmp_path):
    lm.save_pretrained(tmp_path / "saved")
    text = ["--text", STORY, "--length", 160, "--passages", 1, "--facts", 0, "--json"]
    _, row = json.loads(cli("eval", tmp_path / "saved", *text).out)["results"]
    assert row["budget"] == "32" and row["kl"]["mean"] > 0


def test_eval_asks_questions(cli, tmp_path):
    models.save_tiny(folder := tmp_path / "model", max_position_embeddings=1024)
    pair = {"question": "What?", "answers": [{"text": "ferry"}]}
    paragraphs = [
        {"context": text[:250], "qas": [pair]} for text in STORY.read_text().split("\n\n")
    ]
    (squad := tmp_path / "squad.json").write_text(
        json.dumps({"data": [{"paragraphs": paragraphs}]})
    )
    options = ["--text", STORY, "--budget", 90, "--length", 600, "--passages", 1, "--facts", 2]
    options += [
        "--recall",
        "--tasks",
        "all",
        "--squad",
        squad,
        "--cases",
        1,
        "--task-lengths",
        "600,1500",
    ]
    out = cli(
        "eval", folder, *options, "--json", tmp_path / "out", "--plot-recall", tmp_path / "a.png"
    ).out
    marks = json.loads((tmp_path / "out").read_text())["answers"]
    assert {(m["system"], m["length"]) for m in marks} == {
        ("full", 600),
        ("90 merge, recall", 600),
        ("90 merge, recall", 1500),
    }
    for measure in (
        "reworded",
        "look-alike",
        "chain",
        "quotation",
        "squad loss",
        "summary repeats",
    ):
        assert re.search(rf"^{measure} +600 +[\d.]+ +[\d.]+$", out, re.MULTILINE)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "unknown task 'x'" in cli("eval", folder, "--text", STORY, "--tasks", "x", status=1).err
    squad.write_text('{"data": [{}]}')
    assert "0.paragraphs" in cli("eval", folder, "--text", STORY, "--squad", squad, status=1).err


def test_a_missing_template_is_found_before_the_model_is_loaded(cli, folder_model, tmp_path):
    folder = shutil.copytree(folder_model, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    said = cli("generate", folder, "--chat", status=1).err
    assert "needs a chat template" in said and "Loading" not in said


def test_a_file_that_is_not_json_is_named(cli, folder_model, tmp_path):
    folder = shutil.copytree(folder_model, tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    assert "tokenizer.json is trunc" in cli("generate", folder, "--prompt", "a", status=1).err


def test_a_long_file_is_refused_at_its_first_piece_past_the_limit(cli, tmp_path):
    models.save_tiny(tmp_path / "model", "gpt2")
    (path := tmp_path / "long.txt").write_text("The ferry. " * 10**6)
    said = cli("generate", tmp_path / "model", "--prompt-file", path, *EAGER, status=1).err
    assert int(re.search(r"would reach (\d+) tokens", said)[1]) <= pieces.PIECE
    os.truncate(path, 2**40)
    assert "larger than" in cli("generate", tmp_path / "model", "--prompt-file", path, status=1).err
