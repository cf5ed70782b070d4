"""A Session against the same folder under transformers' generate."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import sh_compile
from sh_compile.cli import main
from . import models

STORY = (Path(__file__).parents[1] / "examples" / "story.txt").read_text(encoding="utf-8")
TOKENIZER = models.byte_tokenizer()
LETTERS = {"suppress_tokens": [*{*range(257)} - {*TOKENIZER.encode("abcdefgh")}]}


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "recall"])
def folder(request, folder_model, tmp_path_factory):
    model = models.pretrained(folder_model)
    lm = sh_compile.transform(model, 90, backend="eager", recall=request.param)
    sh_compile.export_onnx(lm, folder := tmp_path_factory.mktemp("session"))
    return folder


@pytest.fixture(scope="module")
def session(folder):
    return sh_compile.Session(folder)


@pytest.fixture(scope="module")
def greedy(folder):
    lm = sh_compile.load_onnx(folder)

    def reply(text, count, **options):
        ids = torch.tensor([TOKENIZER.encode(text)])
        return lm.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :].tolist()

    return reply


def test_every_form_of_prompt_gives_the_greedy_tokens(session, greedy):
    text = STORY[:200]
    messages = [{"role": "user", "content": STORY[:150]}]
    expected = greedy(text, 30, pin=5)
    ids = TOKENIZER.encode(text)
    for prompt in (text, ids, np.array(ids), torch.tensor(ids)):
        reply = session.generate(prompt, 30, pin=5)
        assert (reply.ids, reply) == (
            expected,
            TOKENIZER.decode(expected, skip_special_tokens=True),
        )
    assert session.generate(messages, 30).ids == greedy(f"<user>{STORY[:150]}\n<assistant>", 30)


def test_a_row_is_the_same_alone_in_a_batch_and_streamed(session):
    prompts = [STORY[:200], "a", STORY[300:420]]
    rows = [{"max_new_tokens": 4}, {"temperature": 1.5, "seed": 1}, {"top_k": 3, "seed": 2}]
    alone = [
        session.generate(p, **{"max_new_tokens": 25} | own)
        for p, own in zip(prompts, rows, strict=True)
    ]
    assert [r.ids for r in session.generate(prompts, 25, per_row=rows)] == [r.ids for r in alone]
    pieces = list(session.stream(prompts, 25, per_row=rows))
    assert ["".join(text for row, text in pieces if row == n) for n in range(3)] == alone
    assert "".join(session.stream(prompts[0], 4)) == alone[0]
    assert session.generate("a", 25, temperature=1.5, seed=2) != alone[1]


def test_what_ends_a_reply(session):
    whole = session.generate("Once", 20, **LETTERS)
    stopped = session.generate("Once", 20, stop_strings=whole[9:12], **LETTERS)
    assert (stopped, stopped.ended_by) == (whole[: whole.index(whole[9:12])], "stop_string")
    ended = session.generate("Once", 20, eos_token_id=(end := whole.ids[5]), **LETTERS)
    assert (ended.ids, ended.ended_by) == (whole.ids[: whole.ids.index(end) + 1], "eos")
    assert whole.ended_by == "length"


def test_a_cache_reads_only_what_is_new_and_may_be_edited_or_saved(session, tmp_path):
    cache = session.new_cache(pin=3)
    first = STORY[:130] + session.generate(STORY[:130], 9, cache=cache, **LETTERS)
    cache.save(tmp_path / "cache")
    runner = session.engine.runner
    with mock.patch.object(runner, "step", wraps=runner.step) as step:
        second = session.generate(f"{first} And?", 9, cache=cache, **LETTERS)
    on_its_cache = (call.args[0] for call in step.call_args_list if call.args[0].seen[0] > 90)
    assert min(inputs.seen[0] for inputs in on_its_cache) == 138
    assert cache.seen == [len(first) + 5 + 8]
    loaded = session.load_cache(tmp_path / "cache")
    assert session.generate(f"{first} And?", 9, cache=loaded, **LETTERS) == second
    edited = STORY[:100] + "Why?"
    assert session.generate(edited, 9, cache=cache).ids == session.generate(edited, 9, pin=3).ids
    assert bool(cache.recalled[0]) == bool(session.engine.layout.recall)


def test_one_cache_serves_a_batch_and_stays(session):
    session.generate(STORY[:60], 1, cache=(cache := session.new_cache()))
    prompts = [STORY[:60] + question for question in ("Who?", "Where to?")]
    assert session.generate(prompts, 9, cache=cache) == session.generate(prompts, 9)
    assert cache.seen == [60]


def test_a_stream_notices_that_its_cache_was_used(session):
    stream = session.stream("a", 9, cache=(cache := session.new_cache()), **LETTERS)
    next(stream), session.generate("b", 2, cache=cache)
    with pytest.raises(ValueError, match="something else"):
        next(stream)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "is empty"),
        ([], {}, "is empty"),
        (None, {}, "not a NoneType"),
        ([1.5], {}, "not a float"),
        ([1, 257], {}, "257 is outside the vocabulary"),
        ([{"role": "user", "content": ["a"]}], {}, "message 0 needs"),
        ("a", {"num_beams": 2}, "unknown setting 'num_beams'"),
        ("a", {"top_p": 2}, "top_p=2"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens=0"),
        ("a", {"logit_bias": {300: 1}}, "logit_bias: token id 300"),
        ("a", {"per_row": [{}, {}]}, "2 entries"),
        ("a", {"pin": 90}, "cannot pin"),
    ],
)
def test_bad_input_is_named_and_leaves_the_cache(session, prompt, options, cause):
    session.generate("abc", 1, cache=(cache := session.new_cache()))
    with pytest.raises(ValueError, match=cause):
        session.stream(prompt, cache=cache, **options)
    assert cache.seen == [3]


def test_transformers_applies_a_setting_that_the_sampler_lacks_but_beams_are_refused(
    folder, tmp_path, capsys
):
    path = shutil.copytree(folder, tmp_path / "edited") / "generation_config.json"
    path.write_text(json.dumps({"no_repeat_ngram_size": 1, **LETTERS}))
    sh_compile.accept_edits(path.parent)
    assert sorted(sh_compile.Session(path.parent).generate("z", 8)) == list("abcdefgh")
    path.write_text(json.dumps({"no_repeat_ngram_size": 1, "num_beams": 2, **LETTERS}))
    sh_compile.accept_edits(path.parent)
    with pytest.raises(ValueError, match="sets num_beams, which"):
        sh_compile.Session(path.parent)
    assert main(["generate", str(path.parent), "--prompt", "z", "--max-new-tokens", "8"]) == 0
    assert sorted(capsys.readouterr().out.strip()) == list("abcdefgh")


def test_a_released_folder_without_a_tokenizer_gives_ids():
    stored = Path(__file__).with_name("stored") / "version-1" / "export"
    ids = list(range(40))
    expected = sh_compile.load(stored).generate(torch.tensor([ids]), max_new_tokens=9)
    assert sh_compile.Session(stored).generate(ids, 9) == expected[0, 40:].tolist()
    with pytest.raises(ValueError, match="no tokenizer"):
        sh_compile.Session(stored).generate("a")


def test_the_command_needs_neither_torch_nor_transformers(folder, session):
    script = (
        "import sys; from sh_compile.cli import main; main(sys.argv[1:]); "
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    command = ["generate", folder, "--prompt", STORY[:200], "--max-new-tokens", "9"]
    out = subprocess.check_output([sys.executable, "-X", "utf8", "-c", script, *command])
    assert out.decode() == f"{session.generate(STORY[:200], 9)}\n[]\n"
