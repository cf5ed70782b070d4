"""Recall by the model's own attention, on a model whose retrieval head is known."""

import contextvars
import dataclasses
import functools
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile import Plan, progress
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from sh_compile.layout import Recall
from sh_compile.layout.index_spec import IndexSpec, RetrievalHead
from sh_compile.passes.analysis import retrieval_heads
from sh_compile.runtime.key_index import KeyIndex
from .. import copier, models
from ..copier import synonyms, words
from ..promises import assert_close
from .test_recall import GREEDY, is_back, written

STORED = Path(__file__).parents[1] / "stored" / "index"
BUDGET = 160
ANSWER = 300  # where in the text the passage stands that is asked about
TEXT = words()[:800]  # which passes the model's positions
QUESTION = synonyms(TEXT[ANSWER : ANSWER + 10])
INSTRUCTIONS = words()[800:920]
SHAPES = {
    "last": [TEXT, QUESTION],
    "before instructions": [TEXT, QUESTION, INSTRUCTIONS],
    "first": [INSTRUCTIONS[:6], QUESTION, TEXT],
}


@functools.cache
def program():
    return analyse(copier.Copier())


@functools.cache
def model(budget=BUDGET, **settings):
    return build_model(program(), CompileOptions.checked(budget, backend="eager", **settings))


def after_prompt(lm, *parts):
    cache = lm.new_cache()
    lm.generate(torch.cat(parts)[None], cache=cache, max_new_tokens=1, **GREEDY)
    return cache


def found_answer(cache, parts):
    offset = sum(map(len, parts[: [part is TEXT for part in parts].index(True)]))
    return is_back(cache, offset + ANSWER + 2, offset + ANSWER + 10)


def test_the_head_is_found_and_the_index_is_small():
    lm = model()
    assert lm.engine.layout.index == IndexSpec((RetrievalHead(0, 1, (0,)),), copier.HEAD)
    assert "searches by attention" in str(lm.report)
    assert lm(TEXT[None]).cache.nbytes - lm.new_cache().nbytes == 16 * len(TEXT)


def test_a_model_without_such_a_head_searches_by_ids():
    lm = models.transformed("llama", 60, recall=True)
    assert lm.engine.layout.index is None and "no retrieval head" in str(lm.report)


def test_the_index_changes_no_logit():
    tokens = TEXT[None, :400]
    assert torch.equal(model()(tokens).logits, model(recall=False)(tokens).logits)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_question_may_stand_anywhere(shape):
    assert found_answer(after_prompt(model(), *SHAPES[shape]), SHAPES[shape])


def test_the_text_around_the_best_span_comes_back_too():
    cache = after_prompt(model(), *SHAPES["last"])
    span = model().engine.layout.recall.span
    assert is_back(cache, ANSWER - span // 2, ANSWER + span + span // 4)


def test_a_short_question_beats_prose_that_repeats_earlier_passages():
    prose = []
    for start, new_words in zip((100, 500, 600), INSTRUCTIONS[:60].split(20), strict=True):
        prose += [TEXT[start : start + 12], new_words]
    cache = after_prompt(model(), TEXT, *prose, TEXT[ANSWER : ANSWER + 3])
    assert is_back(cache, ANSWER + 1, ANSWER + 3)


def test_a_question_that_stands_first_comes_back_too():
    assert is_back(after_prompt(model(), *SHAPES["first"]), 8, 14)


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_bits": 4},
        {"weight_bits": 8},
        {"budget": Plan([[40, 200]], 16)},
        {"policy": "window"},
        pytest.param({"backend": "inductor"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_settings_find_it_too(settings):
    options = CompileOptions.checked(**{"budget": BUDGET, "backend": "eager"} | settings)
    parts = SHAPES["before instructions"]
    assert found_answer(after_prompt(build_model(program(), options), *parts), parts)


def test_an_explicit_query_searches_by_attention():
    cache = model()(TEXT[None]).cache
    model().recall(cache, QUESTION[None])
    assert found_answer(cache, [TEXT])


def test_a_reply_copies_on_past_the_spans_that_the_prompt_got(monkeypatch):
    lm = model()
    monkeypatch.setattr(lm.engine.recaller.retriever.lexical, "for_reply", lambda *_: {})
    prompt = torch.cat([TEXT, QUESTION])
    reply = lm.generate(prompt[None], max_new_tokens=150, **GREEDY)[0, len(prompt) :]
    assert reply.tolist() == TEXT[ANSWER + 10 :][:150].tolist()


def test_a_reply_depends_on_neither_neighbours_nor_padding():
    rows = [torch.cat(parts) for parts in SHAPES.values()] + [TEXT[:30]]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    together = written(model(), padded, 30, attention_mask=padded > 0)
    for logits, row in zip(together, rows, strict=True):
        assert_close(logits, written(model(), row[None], 30)[0], 1e-3)


@pytest.mark.parametrize("way", ["saved", "pickled", "cropped"])
def test_the_index_survives(way, tmp_path):
    lm = model()
    cache = lm(torch.cat([TEXT, INSTRUCTIONS])[None] if way == "cropped" else TEXT[None]).cache
    if way == "saved":
        cache.save(tmp_path / "cache")
        cache = lm.load_cache(tmp_path / "cache")
    elif way == "pickled":
        cache = pickle.loads(pickle.dumps(cache))
    else:
        cache.crop(len(TEXT))
    lm.recall(cache, QUESTION[None])
    assert found_answer(cache, [TEXT])


def test_a_cache_without_an_index_is_searched_by_ids(tmp_path):
    cache = model(recall=False)(TEXT[None, :400]).cache
    model()(TEXT[None, 400:], cache=cache)
    cache.save(tmp_path / "cache")
    cache = model().load_cache(tmp_path / "cache")
    model().recall(cache, TEXT[None, ANSWER : ANSWER + 10])
    assert cache.sequences[0].index is None and found_answer(cache, [TEXT])


@pytest.mark.parametrize("write", [sh_compile.export_onnx, lambda lm, to: lm.save_pretrained(to)])
def test_a_folder_keeps_the_heads(write, tmp_path):
    write(model(), tmp_path / "folder")
    lm = sh_compile.load(tmp_path / "folder")
    tokens = TEXT[:300].reshape(3, 100)
    for own, other in zip(*(x(tokens).cache.sequences for x in (model(), lm)), strict=True):
        assert (own.index.packed != other.index.packed).mean() < 0.01
    parts = SHAPES["before instructions"]
    assert found_answer(after_prompt(lm, *parts), parts)


@pytest.mark.parametrize("folder", ["export", "model"])
def test_a_stored_folder_searches_a_stored_index(folder):
    lm = sh_compile.load(STORED / folder)
    cache = lm.load_cache(STORED / "cache.safetensors")
    lm.recall(cache, QUESTION[None])
    assert found_answer(cache, [TEXT])


def test_a_session_finds_it_and_shows_progress_on_a_long_text(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LONG_TEXT", 300)
    prompt = torch.cat([TEXT, QUESTION])
    session = sh_compile.Session(STORED / "export")
    in_logs = contextvars.copy_context()
    in_logs.run(progress.IN_LOGS.set, True)
    reply = in_logs.run(session.generate, prompt.tolist(), max_new_tokens=5)
    assert reply == TEXT[ANSWER + 10 :][:5].tolist()
    assert re.search(r"Prefilling \d+ tokens \.\.\. \d+%", capsys.readouterr().err)
    in_logs.run(model(), TEXT[None])
    assert "Prefilling 800 tokens ... " in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama", "gpt_neox"])
def test_keys_in_the_index_do_not_depend_on_positions(name):
    """A first layer's key depends on its token and its position alone."""
    fresh = dataclasses.replace(models.program(name))
    width = fresh.cache_spec.stores[0].key_width
    first_layer = retrieval_heads.MeasuredHead(0, 0, (1.0,), np.zeros(width, np.float32))
    vars(fresh)["retrieval_heads"] = retrieval_heads.choose_heads([first_layer], allowance=99)
    lm = build_model(fresh, CompileOptions.checked(60, backend="eager"))
    packed = lm(torch.arange(3, 13).repeat(9)[None]).cache.sequences[0].index.packed
    assert (packed[10:] == packed[:-10]).all() and (packed[1:] != packed[:-1]).any()


@given(st.integers(0, 99), st.lists(st.integers(1, 40), min_size=1, max_size=5))
def test_scores_are_those_of_the_keys_to_four_bits(seed, counts):
    spec = IndexSpec((RetrievalHead(0, 0, (0, 2)), RetrievalHead(1, 0, (1,))), width=8)
    features = np.random.default_rng(seed).standard_normal((sum(counts), 5, 8), np.float32)
    index = KeyIndex.of(spec)
    for part in np.split(features, np.cumsum(counts)[:-1]):
        index = index.extended(len(part), lambda part=part: part)
    queries = index.newest_queries
    keys = features[:, [0, 0, 1]]
    exact = np.einsum("qhd,khd->hqk", features[-counts[-1] :, 2:], keys)
    half_step = abs(keys).max(-1).T[:, None] / 15
    most_error = 1.02 * half_step * abs(queries).sum(-1).T[:, :, None]
    assert (abs(index.scores(queries, slice(None)) - exact) <= most_error).all()


@pytest.mark.parametrize(("budget", "spans"), [(320, 3), (800, 5), (4096, 21)])
def test_the_room_for_spans_grows_with_the_budget(budget, spans):
    chunk = min(budget // 6, 128)
    assert Recall.within(budget, chunk, 8192).grown([budget], chunk, 8192).spans == spans
