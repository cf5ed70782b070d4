"""Which tokens of a prompt are taken for its question."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile.compiler import CompileOptions
from sh_compile.integrations import factory
from sh_compile.integrations.subfolders import token_texts
from sh_compile.layout import SINKS
from sh_compile.runtime import Punctuation
from sh_compile.runtime.recall.excerpts import excerpts_of
from .. import copier, models
from .test_recall import is_back
from .test_retrieval_heads import ANSWER, BUDGET, INSTRUCTIONS, TEXT, after_prompt, program

STORED = Path(__file__).parents[1] / "stored" / "punctuation"
VOCABULARY = ["<end>", "<role>", "\n", "\n\n", ".", "?", '?"', "?\n", "\uff1f", "word", "asked"]
PUNCTUATION = Punctuation.of(VOCABULARY, len(VOCABULARY))
TOKEN = re.compile("|".join(map(re.escape, sorted(VOCABULARY, key=len, reverse=True))))
SENTENCE = "word " * 14 + "."
PARAGRAPH = SENTENCE * 6
DOCUMENT = "\n\n".join([PARAGRAPH] * 12)
DIALOGUE = "\n".join(["word " * 12 + "?"] * 80)
ASKED = "asked " * 8


def chat(*messages):
    header = "<role>" * 3 + "\n"
    return header + "".join(f"{message}<end>{header}" for message in messages)


def weights_of(text, punctuation=PUNCTUATION):
    """Return the weights of the question's tokens, and of all others."""
    prompt = np.array([VOCABULARY.index(token) for token in TOKEN.findall(text)])
    excerpts = excerpts_of(prompt, (0,), punctuation, most=512)
    weights = np.zeros(len(prompt))
    weights[excerpts.indices] = excerpts.weights
    return [weights[prompt == VOCABULARY.index(word)] for word in ("asked", "word")]


PROMPTS = {
    "last": chat(f"{DOCUMENT}\n\n{ASKED}?"),
    "without a question mark": chat(f"{DOCUMENT}\n\n{ASKED}."),
    "with a full-width one": chat(f"{DOCUMENT}{ASKED}\uff1f"),
    "before empty lines": chat(f"{DOCUMENT}\n\n{ASKED}?\n \n\n \n\n"),
    "without a template": f"{DOCUMENT}\n\n{ASKED}?\nword",
    "before instructions": chat(f"{DOCUMENT}\n\n{ASKED}?{SENTENCE * 8}"),
    "before long instructions": chat(f"{DOCUMENT}\n\n{ASKED}?{SENTENCE * 22}"),
    "after questions in the text": chat(f"{DIALOGUE}\n\n{ASKED}?"),
    "before a quoted question": chat(f'{DOCUMENT}{ASKED}? word word ?"'),
    "after an earlier question": chat(f"word word ?\n\n{DOCUMENT}", SENTENCE, f"{ASKED}?"),
    "first": chat(f"{ASKED}?\n\n{DOCUMENT}"),
    "first, after a preamble": chat(f"{SENTENCE * 6}{ASKED}?\n\n{DOCUMENT}"),
    "in the system message": chat(f"{ASKED}?", DOCUMENT),
    "after a long system message": chat(DOCUMENT, f"{ASKED}?\n\n{DOCUMENT}"),
    "in an earlier turn": chat(DOCUMENT, SENTENCE, f"{ASKED}?", SENTENCE, DOCUMENT),
}


@pytest.mark.parametrize("where", PROMPTS)
def test_the_question_outweighs_all_other_words(where):
    asked, others = weights_of(PROMPTS[where])
    assert asked.min() > others.max()


def test_the_model_is_run_on_little_but_a_plain_question():
    asked, others = weights_of(PROMPTS["last"])
    assert asked.all() and np.count_nonzero(others) < 10


@pytest.mark.parametrize("where", ["last", "before instructions", "first", "in the system message"])
def test_without_punctuation_every_likely_place_is_searched_for(where):
    asked, _ = weights_of(PROMPTS[where], Punctuation.of([], len(VOCABULARY)))
    assert asked.all()


def test_an_order_that_comes_last_is_searched_for_beside_an_earlier_question():
    asked, _ = weights_of(chat(f"word word ?\n\n{DOCUMENT}", SENTENCE, f"{ASKED}."))
    assert asked.all()


@given(
    st.lists(st.tuples(st.integers(-2, len(VOCABULARY) - 1), st.integers(1, 150)), max_size=12),
    st.integers(1, 300),
)
def test_any_prompt_gives_valid_excerpts(runs, most):
    prompt = np.array([token for token, count in runs for _ in range(count)], np.int64)
    indices, weights = excerpts_of(prompt, (0,), PUNCTUATION, most)
    assert len(indices) == len(weights) <= most
    assert (np.diff(indices) > 0).all() and (indices >= SINKS).all()
    assert (prompt[indices] > 0).all()  # neither an image's tokens, nor a message's end
    assert (np.isfinite(weights) & (weights > 0)).all()


def test_the_marks_come_from_the_tokenizer_beside_the_model(tmp_path):
    tokenizer = models.byte_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    punctuation = Punctuation.of(token_texts(str(tmp_path), ""), len(tokenizer) + 5)
    marks = punctuation.marks(np.array(tokenizer.encode("a.\nb?", add_special_tokens=False)))
    assert np.array(marks).tolist() == [[0, 0, 1, 0, 0], [0, 1, 0, 0, 1], [0, 0, 0, 0, 1]]
    assert token_texts("", "") == []


# The copier is asked a short question first. Its text ends in long repeats of other passages.
QUESTION_MARK = copier.WORDS
LINE_BREAK = copier.WORDS + int(INSTRUCTIONS[-1])
ASKED_FIRST = [
    INSTRUCTIONS[:SINKS],
    TEXT[ANSWER : ANSWER + 4],
    torch.tensor([QUESTION_MARK, LINE_BREAK]),
    TEXT,
    *(TEXT[start : start + 16] for start in (50, 150, 420, 520, 620)),
]


def copier_with_punctuation():
    texts = ["word"] * 2 * copier.WORDS
    texts[QUESTION_MARK] = "?"
    texts[LINE_BREAK] = "\n"
    return built_with(texts)


def built_with(texts):
    with mock.patch.object(factory, "token_texts", return_value=texts):
        return factory.build_model(program(), CompileOptions.checked(BUDGET, backend="eager"))


def finds_answer(lm):
    start = sum(map(len, ASKED_FIRST[:3])) + ANSWER
    return is_back(after_prompt(lm, *ASKED_FIRST), start + 1, start + 6)


def test_a_question_mark_decides_what_comes_back():
    assert finds_answer(copier_with_punctuation())
    without = built_with([])
    assert not finds_answer(without) and "tokenizer was not found" in str(without.report)


def test_a_folder_keeps_the_marks(tmp_path):
    sh_compile.export_onnx(copier_with_punctuation(), tmp_path / "folder")
    assert finds_answer(sh_compile.load(tmp_path / "folder"))


def test_a_stored_folder_has_its_marks():
    assert finds_answer(sh_compile.load(STORED))
