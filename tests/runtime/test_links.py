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
    found = [Found(spot - 8, 0, 10), *[Found(spot - 8, 0, 1)] * 4]
    best, *spans = links.added_to(found, spot, text.words != unusable, LENGTH)
    assert best == found[0]
    texts = [text.at(slice(span.start, span.start + LENGTH)) for span in spans]
    return [sentence for text in texts for sentence in sentences if sentence in text]


@given(st.integers(0, 6).flatmap(lambda count: st.permutations(range(count + 1))))
def test_a_chain_is_followed_wherever_its_facts_stand(order):
    names = ["Vel trano", *(f"firm{number} inc{number}" for number in range(len(order)))]
    chain = [FIRST, *(f"{names[n]} owns{n} {names[n + 1]} ." for n in range(len(order) - 1))]
    assert linked(*(chain[number] for number in order)) == chain[1:6]


NO_LINKS = {
    "a name in three places": [FIRST, "Vel trano is old .", "Vel trano grows ."],
    "the question's own name": [FIRST, "Anna Alder sings ."],
    "a common word": [FIRST, "Vel trano is old .", "Vel Vel Vel Vel ."],
    "two links": [FIRST, "Vel trano is old .", "Anna Alder never Alder works ."],
}


@pytest.mark.parametrize("case", NO_LINKS)
def test_prose_on_one_topic_is_no_chain(case):
    assert linked(*NO_LINKS[case]) == []


def test_a_span_holds_no_token_that_is_unusable():
    sentences = FIRST, "Vel trano has this image ."
    assert linked(*sentences) == [sentences[1]]
    assert linked(*sentences, unusable="image") == []


def test_a_model_gets_the_chain_back():
    text = words()[:500].clone()
    text[200:202] = text[66:68]
    text[300:302] = text[206:208]
    cache = after_prompt(model(320), text, words()[600:680], text[58:64])
    assert all(is_back(cache, start, start + 8) for start in (60, 200, 300))
