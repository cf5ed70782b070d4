"""``sh-compile eval --chats``, beside transformers' own replies and those of a Session."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import sh_compile
from sh_compile.cli import main
from sh_compile.cli.eval import RESULTS_FILE
from .. import models

STORY = Path(__file__).parents[2] / "examples" / "story.txt"
POSITIONS = 512
NEW_TOKENS = 8
TEXT = STORY.read_text()
SHORT = [{"role": "user", "content": "Hello"}]
LONG = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": f"{TEXT[:330]}\x1b[2J[bold]<end>\nChat 9 {TEXT[40:90]}"},
]
TOO_LONG = [{"role": "user", "content": TEXT[:600]}]


@pytest.fixture
def run_eval(capsys):
    def run(*arguments, status=0):
        assert main(["eval", *map(str, arguments)]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats") / "model"
    model = models.save_tiny(folder, "gpt2", n_positions=POSITIONS)
    # Sampling must be switched off on both sides, and the penalty applied on both.
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=1.3)
    model.generation_config.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def chats(original):
    path = original.with_name("chats.jsonl")
    saved = [SHORT, [*LONG, {"role": "assistant", "content": "Saved."}], TOO_LONG]
    text = "".join(f"{json.dumps({'messages': messages})}\r\n" for messages in saved)
    path.write_bytes(text.encode("utf-8-sig"))
    return path


@pytest.fixture(scope="module")
def exported(original):
    folder = original.with_name("export")
    assert main(["export", str(original), "--budget", "160", "-o", str(folder)]) == 0
    return folder


def test_the_replies_are_those_of_transformers_and_of_a_session(
    run_eval, original, exported, chats, tmp_path
):
    results = tmp_path / "results.json"
    flags = ["--chats", chats, "--max-new-tokens", NEW_TOKENS, "--json", results]
    out = run_eval(exported, *flags).out
    assert RESULTS_FILE.matches(results)  # so that the next run may replace it
    short, long, too_long = json.loads(results.read_text())["chats"]

    session = sh_compile.Session(exported)
    model = models.pretrained(original)
    for result, messages in ((short, SHORT), (long, LONG), (too_long, TOO_LONG)):
        ids = session.tokenizer.encode_chat(messages)
        expected = session.generate(messages, NEW_TOKENS, temperature=0)
        (ours,) = result["replies"]
        assert ours["reply"] == session.tokenizer.decode(expected.ids)
        assert ours["evicted"] == expected.evicted
        assert [(x["start"], x["stop"]) for x in ours["recalled"]] == expected.recalled
        for span in ours["recalled"]:
            assert span["text"] in session.tokenizer.render(messages)
        if len(ids) < POSITIONS:
            full = model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)
            assert result["full_reply"] == session.tokenizer.decode(full[0, len(ids) :].tolist())
            assert ours["same"] == (expected.ids == full[0, len(ids) :].tolist())

    assert [x["replies"][0]["same"] for x in (short, long, too_long)] == [True, False, None]
    assert short["replies"][0]["evicted"] == 0 and long["replies"][0]["recalled"]
    headings = [line.split(",")[0] for line in out.splitlines() if line.startswith("Chat")]
    assert headings == ["Chat 2 (line 2)", "Chat 3 (line 3)"]
    assert f"{long['replies'][0]['evicted']} tokens evicted" in out and "span of tokens" in out
    assert f"too long for the model's {POSITIONS} positions" in out
    assert "\\x1b[2J[bold]" in out and "\x1b" not in out
    assert out.splitlines()[-1].split()[-4:] == ["1", "1", "1", "2"]


def test_several_settings_without_recall_beside_a_text(run_eval, original, chats):
    flags = ["--chats", chats, "--max-new-tokens", NEW_TOKENS, "--budget", "40,480", "--no-recall"]
    text = ["--text", STORY, "--length", 500, "--passages", 1, "--facts", 0]
    out = run_eval(original, *flags, *text).out
    header, full, small, _ = (line.split() for line in out.splitlines()[1:5])
    assert [row[header.index("recall")] for row in (full, small)] == ["-", "off"]
    assert "480 merge: the same, with 0 tokens evicted" in out
    assert "40 merge: the chat is too long without recall" in out
    assert out.splitlines()[-1].split() == ["480", "merge", "2", "0", "1", "0"]


@pytest.mark.slow
def test_a_saved_folder_ends_both_replies_at_the_position_limit(run_eval, original, tmp_path):
    lm = sh_compile.transform(models.pretrained(original), POSITIONS, backend="eager", recall=False)
    lm.save_pretrained(tmp_path / "saved")
    around = len(
        models.byte_tokenizer().apply_chat_template(SHORT, add_generation_prompt=True).input_ids
    )
    nearly_full = [{"role": "user", "content": "Hello" + "!" * (POSITIONS - around - 3)}]
    (path := tmp_path / "chat.json").write_text(json.dumps(nearly_full, indent=2))
    (result,) = json.loads(run_eval(tmp_path / "saved", "--chats", path, "--json").out)["chats"]
    assert result["replies"][0]["same"] and result["replies"][0]["shared_tokens"] == 3


def test_mistakes_are_named_before_a_model_is_loaded(run_eval, chats, tmp_path):
    def error(*flags):
        return run_eval(tmp_path / "no model", *flags, status=1).err

    assert "give --text, --chats or both" in error()
    assert "--plot needs --text" in error("--chats", chats, "--plot")
    assert "chats.jsonl" in error("--chats", chats, "--json", chats)
    assert "story.txt, line 1, column 1: not valid JSON" in error("--chats", STORY)


def test_a_chat_that_the_template_refuses_is_named(run_eval, original, chats, tmp_path):
    folder = shutil.copytree(original, tmp_path / "strict")
    template = folder / "chat_template.jinja"
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    template.write_text(refusal + template.read_text())
    error = run_eval(folder, "--chats", chats, "--budget", 40, status=1).err
    assert "chats.jsonl, line 2, chat 2" in error and "no system" in error
