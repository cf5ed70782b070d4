"""Facts that only a name joins to the question's best match come back with it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sh_compile.runtime.recall.attention_search import Found
from sh_compile.runtime.recall.links import Links
from ..copier import words
from .sentences import Words, filler
from .test_recall import is_back
from .test_retrieval_heads import after_prompt, model

LENGTH = 32
FIRST = "Anna Alder works at Vel trano ."


def linked(*sentences, unusable=""):
    """Return the sentences that are in the linked spans, if the question has matched FIRST."""
    parts = [f"{filler(f'f{number}x', 8)} {each}" for number, each in enumerate(sentences)]
    text = Words(" ".join([*parts, filler("z", 8)]))
    spot = text.words.tolist().index("works")
    links = Links(text.ids, text.ids[spot - 2 : spot], text.punctuation)
    found = [Found(spot - 8, 0, 10)]
    usable = text.words != unusable
    best, *spans = links.added_to(found, spot, usable=usable, length=LENGTH, count=5)
    assert best == found[0]
    texts = [text.at(slice(span.start, span.start + LENGTH)) for span in spans]
    return [sentence for text in texts for sentence in sentences if sentence in text]


@given(st.integers(0, 6).flatmap(lambda count: st.permutations(range(count + 1))))
def test_a_chain_is_followed_wherever_its_facts_stand(order):
    names = ["Vel trano", *(f"firm{number} inc{number}" for number in range(len(order)))]
    chain = [FIRST, *(f"{names[n]} owns{n} {names[n + 1]} ." for n in range(len(order) - 1))]
    assert linked(*(chain[number] for number in order)) == (chain[1:5] if len(chain) > 3 else [])


CHAIN = "Vel trano owns Cor vex .", "Cor vex bought Nova tek .", "Nova tek has this image ."
SPOILERS = {
    "a name in three places": "Cor vex grows .",
    "a common word": "Cor Cor Cor Cor .",
    "a second link": "Alder works .",
}


@pytest.mark.parametrize("case", SPOILERS)
def test_prose_on_one_topic_is_no_chain(case):
    assert linked(FIRST, *CHAIN, SPOILERS[case]) == []


def test_a_name_that_the_question_has_is_no_link():
    assert linked(FIRST, *CHAIN, "Anna Alder sings .") == list(CHAIN)


def test_a_span_holds_no_token_that_is_unusable():
    assert linked(FIRST, *CHAIN, unusable="image") == list(CHAIN[:2])


def test_a_model_gets_the_chain_back():
    text = words()[:500].clone()
    text[200:202] = text[66:68]
    text[300:302] = text[206:208]
    text[120:122] = text[306:308]
    cache = after_prompt(model(), text, words()[600:680], text[58:64])
    assert all(is_back(cache, start, start + 8) for start in (60, 200, 300))
