"""Which evicted text a reply calls for, as it goes on."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sh_compile.runtime.recall import attention, wanted
from sh_compile.runtime.sequence import Sequence, Span
from sh_compile.runtime.tokens import TokenIds
from .test_recall import is_back
from .test_retrieval_heads import ANSWER, QUESTION, TEXT, after_prompt, model

LENGTH = 20


def sequence_of(ids, *starts):
    return Sequence(ids=TokenIds.of(np.array(ids)), recalled=tuple(map(Span, starts)))


@given(st.integers(0, 999), st.lists(st.integers(4, 150), max_size=3))
def test_a_name_is_a_pair_of_rare_tokens_that_is_mentioned_once(seed, starts):
    generator = np.random.default_rng(seed)
    ids = generator.integers(0, 60, 200).tolist()
    text = ids[:180]
    pairs = [tuple(text[at - 1 : at + 1]) for at in range(1, len(text))]
    for name in pairs[::9]:
        sequence = sequence_of([*ids, name[0]], *starts)
        end = pairs.index(name) + 1
        ranges = sequence.recalled_ranges(LENGTH)
        is_cached = end < 4 or any(a <= end < b - wanted.LOOKAHEAD for a, b in ranges)
        is_name = pairs.count(name) == 1 and max(map(text.count, name)) <= 4
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(wanted, "RARE", 1 / 50)
            is_missing = wanted.missing_tokens(sequence, len(text), LENGTH)
            spot = wanted.named_spot(sequence, name[1], is_missing)
        assert spot == (end if is_name and not is_cached else None)


def test_a_name_comes_back_at_a_step_that_does_not_search_the_index(monkeypatch):
    monkeypatch.setattr(attention, "TOKENS_PER_STEP", 1)
    lm = model()
    cache = after_prompt(lm, TEXT, QUESTION)
    assert is_back(cache, ANSWER + 2, ANSWER + 10) and not is_back(cache, 100, 102)
    for token in TEXT[100:102]:
        with torch.no_grad():
            lm.engine.decode(cache, [int(token)])
    assert is_back(cache, 100, 108)


@pytest.mark.parametrize(
    ("drawn", "ends_in_lead", "expected"),
    [
        ({100: 0.3}, False, 100),
        ({100: 0.15}, False, None),
        ({100: 0.15}, True, 100),
        ({100: 0.08}, True, None),
        ({100: 0.3, 45: 0.35}, True, None),  # the reply is copying from a span that is back
        ({100: 0.3, 190: 0.35}, True, None),  # or from its newest tokens
        ({58: 0.3}, False, 58),  # it has come to that span's end
    ],
)
def test_a_spot_must_draw_more_than_anything_that_is_cached(drawn, ends_in_lead, expected):
    sequence = sequence_of([*range(197), *(range(97, 100) if ends_in_lead else range(3))], 40)
    shares = np.zeros(200, np.float32)
    shares[list(drawn)] = list(drawn.values())
    shares[0] = 1 - shares.sum()
    is_missing = wanted.missing_tokens(sequence, 180, LENGTH)
    assert wanted.attended_spot(sequence, shares, is_missing) == expected
