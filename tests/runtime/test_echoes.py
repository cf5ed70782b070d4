"""A question that repeats an earlier one, with other particulars, must not bring that one back."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sh_compile.runtime.recall import echoes
from sh_compile.runtime.recall.excerpts import Excerpts
from sh_compile.runtime.recall.punctuation import Punctuation
from ..copier import WORDS, words
from .sentences import Words, filler
from .test_recall import is_back
from .test_retrieval_heads import after_prompt, model

FACTS = f"{filler('a')} Boris Birch has room 12 . {filler('b')}"


def echoes_in(earlier, question):
    """Return the words of the frame, the particulars and the echoes."""
    text = Words(f"{earlier} {FACTS} {question}")
    end = len(text.ids) - len(question.split())
    indices = np.arange(end, len(text.ids))
    found = echoes.echoes_of(
        text.ids,
        Excerpts(indices, np.ones(len(indices), np.float32)),
        end=end,
        punctuation=text.punctuation,
        message_ends=text.message_ends,
    )
    return (
        text.at(indices[found.is_frame]),
        text.at(indices[found.is_particular]),
        text.at(np.flatnonzero(found.is_echo)),
    )


@pytest.mark.parametrize(
    "request_for",
    [
        "So which room do I find {} in ? <end> assistant",
        "Now tell me the room of {} . <end> assistant",
        "Q: the number of the room of {} is",
    ],
)
def test_an_earlier_request_is_an_echo(request_for):
    earlier = request_for.format("Anna Maria Alder")
    frame, particulars, echo = echoes_in(f"{earlier} 31 .", request_for.format("Boris Birch"))
    sentence = request_for.removesuffix(" <end> assistant")
    assert frame == sentence.replace(" {}", "") and particulars == "Boris Birch"
    assert echo == sentence.format("Anna Maria Alder")


def test_the_other_sentences_of_a_request_count_too():
    request_for = "Now look up the entry of {0} . So which room do I find {0} in ? Answer:"
    found = echoes_in(request_for.format("Anna Alder"), request_for.format("Boris Birch"))
    assert found[1] == "Boris Birch Boris Birch"


def test_the_particulars_weigh_most_and_an_echo_asks_nothing():
    is_echo = np.arange(10) < 2
    asking = Excerpts(np.array([1, 2, 10, 11]), np.full(4, 5, np.float32))
    found = echoes.Echoes(asking.indices == 10, asking.indices == 11, is_echo)
    echo, other, frame, particular = found.weighted(asking)
    assert 0 == echo < frame < other == 5 < particular


NO_ECHOES = {
    "a claim": (
        "The bridge was built in 1887 by Anna Alder .",
        "The bridge was built in 1887 by Boris Birch . <end> assistant",
    ),
    "a claim without a template": (
        "The bridge was built in 1887 by Anna Alder .",
        "The bridge was built in 1887 by Boris Birch .",
    ),
    "a statement made into a question": (
        "The bridge was built in 1887 by Anna Alder .",
        "The bridge was built in 1887 by Boris Birch ?",
    ),
    "a transcript": (
        "So which room do I find Anna Alder in ? She shares with Birch .",
        "So which room do I find Boris Birch in ? <end> assistant",
    ),
    "a list that has the very question": (
        "So where do I find Anna Alder now ? A: 31 . So where do I find Boris Birch now ? A: 12 .",
        "So where do I find Boris Birch now ? A:",
    ),
    "particulars that the text lacks": (
        "So where do I find Anna Alder now ? A:",
        "So where do I find Ana Adler now ? A:",
    ),
    "a word more": (
        "So where do I find Boris now ? A:",
        "So where do I find Boris Birch now ? A:",
    ),
    "a quotation with a slip": (
        "the the the the He walked down to a mill by night and slept .",
        "He walked down to the mill by night and",
    ),
}


@pytest.mark.parametrize("case", NO_ECHOES)
def test_what_may_be_the_answer_is_no_echo(case):
    assert echoes_in(*NO_ECHOES[case]) == ("", "", "")


@given(st.integers(4, 12), st.integers(0, 6), st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_every_earlier_question_is_found(before, after, lengths):
    def question(particulars):
        frame = [f"word{number}" for number in range(before + after + 2)]
        return ["So", *frame[: before + 2], *particulars, *frame[before + 2 :], "?"]

    earlier = [question([f"name{number}"] * length) for number, length in enumerate(lengths)]
    text = " ".join(" ".join([*each, "A:", "reply", "."]) for each in earlier)
    _, particulars, echo = echoes_in(text, " ".join([*question(["Boris", "Birch"]), "A:"]))
    assert particulars == "Boris Birch"
    assert echo.split() == [word for each in earlier for word in each]


def test_the_answer_comes_back_in_place_of_the_earlier_question(monkeypatch):
    text, frame, other = words()[:400], words()[500:514], words()[520:523]
    stop, mark, cue = words()[530:533].split(1)
    texts = {int(stop): ".", int(mark): "?"}
    punctuation = Punctuation.of((texts.get(token, "") for token in range(WORDS)), 2 * WORDS)
    lm = model()
    monkeypatch.setattr(lm.engine.recaller.retriever, "punctuation", punctuation)
    earlier = torch.cat([text[:200], stop, frame, other, mark, cue])
    cache = after_prompt(lm, earlier, text[200:], stop, frame, text[100:103], mark, cue)
    assert is_back(cache, 100, 105)
    assert not any(is_back(cache, at, at + 1) for at in range(202, len(earlier)))
