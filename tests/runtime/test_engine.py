"""The engine's answer to a history that has diverged, and the ids that it rests on."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sh_compile.runtime.tokens import FIRST_CONTENT_HASH, NO_ID, TokenIds
from .. import fake
from ..generation.serving import text

BUDGET = 48


def reply(engine, cache, prompt, pin=None, count=5):
    cache = engine.prepare(cache, [prompt], pins=None if pin is None else [pin])
    ids = [int(engine.prefill(cache, [prompt]).argmax())]
    while len(ids) < count:
        ids.append(int(engine.decode(cache, ids[-1:]).argmax()))
    return ids


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 90), st.integers(0, 3)), max_size=6))
def test_any_history_gives_what_a_fresh_cache_gives(turns):
    """Each turn keeps some of the history, adds new tokens, and has a pin."""
    engine = fake.engine(BUDGET)
    cache = engine.new_cache(1)
    history = text(60)
    for seed, (kept, added, pin) in enumerate(turns):
        prompt = np.concatenate([history[:kept], text(added if kept else added + 1, seed)])
        ids = reply(engine, cache, prompt, pin)
        assert ids == fake.reference_reply(prompt, 5, BUDGET, pin)
        history = np.concatenate([prompt, ids])
        assert cache.sequences[0].ids.array.tolist() == history[:-1].tolist()


def test_a_cache_that_was_saved_without_ids_learns_them_from_the_next_prompt(tmp_path):
    engine = fake.engine(BUDGET)
    cache = engine.new_cache(1)
    history = np.concatenate([text(100), reply(engine, cache, text(100))])
    cache.save(tmp_path / "cache")
    loaded = engine.load_cache(tmp_path / "cache")
    with pytest.raises(ValueError, match="saved without recall"):
        loaded.crop(50)

    engine.runner.steps.clear()
    assert reply(engine, loaded, history) == fake.reference_reply(history, 5, BUDGET)
    assert sum(map(sum, engine.runner.steps)) == 5
    loaded.crop(50)
    assert loaded.seen == [50]

    edited = np.concatenate([[1], history[1:]])
    loaded = engine.load_cache(tmp_path / "cache")
    assert reply(engine, loaded, edited) == fake.reference_reply(edited, 5, BUDGET)


@given(st.lists(st.tuples(st.integers(0, 20), st.lists(st.integers(0, 99), max_size=70))))
def test_ids_that_share_memory_never_change_each_other(extensions):
    made = [(TokenIds(), [])]
    for index, new in extensions:
        ids, expected = made[index % len(made)]
        made.append((ids.extended(np.array(new, np.int64)), expected + new))
    assert all(ids.array.tolist() == expected for ids, expected in made)
    assert pickle.loads(pickle.dumps(made[-1][0])) == made[-1][0]


def test_a_token_that_came_as_an_embedding_has_no_id():
    ids = TokenIds.of(np.array([5, FIRST_CONTENT_HASH + 5, 7]))
    assert (ids.array.tolist(), ids.missing) == ([5, NO_ID, 7], 1)


@given(st.integers(1, 200))
def test_evicted_counts_the_tokens_that_have_no_slot(length):
    engine = fake.engine(BUDGET)
    cache = engine.new_cache(1)
    reply(engine, cache, text(length), count=1)
    assert cache.evicted == [length - int((cache.positions(0) >= 0).sum())]
