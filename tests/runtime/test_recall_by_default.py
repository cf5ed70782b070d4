"""With no option but a budget a model recalls, and all that eviction alone allows still works."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sh_compile import Plan
from .. import fake
from ..generation.serving import text
from ..models import original, transformed
from ..promises import assert_close, random_ids
from .test_recall import DOUBLE, GREEDY, asking, is_back, written

STORED = Path(__file__).parents[1] / "stored" / "cache-3.safetensors"


def by_default(name, budget, **settings):
    return transformed(name, budget, recall=None, **settings)


@pytest.mark.parametrize("policy", ["merge", "h2o"])
def test_until_a_span_is_back_the_policy_has_every_slot(policy):
    lm = by_default("llama", 60, policy=policy)
    tokens = asking(200, 50)
    output = lm(tokens)
    assert torch.equal(output.logits, transformed("llama", 60, policy=policy)(tokens).logits)
    lm.recall(output.cache, tokens[:, -4:])
    assert is_back(output.cache, 50, 54)


@given(st.integers(90, 200), st.integers(0, 30))
def test_the_policy_chooses_what_gives_way_to_spans_and_later_tokens_find_their_slots(length, pin):
    """The fake policy drops its oldest slots, so what must be left is easy to say."""
    engine = fake.engine(90, recall=True)
    tokens = np.concatenate([text(length), 100 + np.arange(20)])[None]
    cache = engine.new_cache(1, [pin])
    engine.feed(cache, tokens[:, :length], np.ones((1, length), bool), keep=1)
    engine.recaller.recall_for_queries(cache, [tokens[0, 30:40]])
    engine.feed(cache, tokens[:, length:], np.ones((1, 20), bool), keep=1)

    sequence = cache.sequences[0]
    spans = [tokens[0, start : start + 12] for start, _ in sequence.recalled]
    slots = cache.state["g0_keys"][0, 0, :, 0][cache.positions(0)[0, 0] >= 0]
    leading, recalled, newest = np.split(slots, np.cumsum([max(pin, 4), 12 * len(spans)]))
    assert leading[:pin].tolist() == tokens[0, :pin].tolist()
    assert spans and recalled.tolist() == np.concatenate(spans).tolist()
    assert newest.tolist() == tokens[0, -len(newest) :].tolist()
    assert cache.positions(0)[0, 0, len(slots) - 1] == length + 19


def test_what_gives_way_to_spans_is_merged_and_not_lost():
    lm = by_default("llama", 60, chunk=6, dtype=DOUBLE)  # 24 slots for spans are 4 chunks
    tokens = asking(200, 50)
    cache = lm(tokens).cache
    lm.recall(cache, tokens[:, -20:])
    counts = cache.state["g1_bias"].exp() * (cache.positions(1) >= 0)
    assert_close(counts.sum(2), torch.full((1, 2), 200.0 + 24, dtype=DOUBLE), 1e-9)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("llama", {"budget": 8, "policy": "window", "chunk": 3}, "no room for recall"),
        ("llama", {"budget": 300}, "holds all 256 positions"),
        ("mistral", {"budget": 250}, "sliding window"),
    ],
)
def test_the_report_says_why_a_model_cannot_recall(name, settings, reason):
    lm = by_default(name, **settings)
    assert lm.engine.recaller is None and reason in str(lm.report)
    tokens = random_ids(1, min(settings["budget"], 256))
    assert_close(lm(tokens).logits, original(name)(tokens).logits)


def test_a_plan_recalls():
    lm = by_default("rotary", Plan([[20, 84], [72, 64]], 4))
    lm.generate(asking(200, 50), cache=(cache := lm.new_cache()), max_new_tokens=1, **GREEDY)
    assert is_back(cache, 50, 54)


@pytest.mark.parametrize(("pin", "spans"), [(18, 2), (30, 1), (42, 0)])
def test_a_long_pin_takes_its_room_from_the_spans(pin, spans, recwarn):
    lm = by_default("llama", 60)
    cache = lm.new_cache(pin=pin)
    written(lm, asking(200, 50), 2, cache=cache)
    assert len(cache.sequences[0].recalled) == spans
    assert cache.positions(0)[0, :, :pin].eq(torch.arange(pin)).all()
    assert any("room from recall" in str(x.message) for x in recwarn) == (spans < 2)


def after_embeddings(lm):
    """A cache of 20 embeddings and then ids, which has recalled a span of those."""
    tokens = asking(200, 50)
    embeddings = torch.randn(1, 20, 64, generator=torch.Generator().manual_seed(0)) / 4
    cache = lm(tokens[:, 20:-4], cache=lm(inputs_embeds=embeddings).cache).cache
    lm.recall(cache, tokens[:, -4:])
    return cache


def test_text_after_embeddings_is_recalled_but_cannot_restart_or_be_cropped(tmp_path):
    lm = by_default("llama", 60)
    cache = after_embeddings(lm)
    assert is_back(cache, 50, 54) and min(cache.sequences[0].recalled).start >= 20
    with pytest.raises(ValueError, match="have no ids"):
        cache.crop(100)
    with pytest.warns(UserWarning, match="256 positions"):
        assert lm(random_ids(1, 100), cache=cache).cache.sequences[0].position == 296


def test_a_stored_cache_with_missing_ids_goes_on_as_it_did(tmp_path):
    lm = by_default("llama", 60)
    cache = after_embeddings(lm)
    cache.save(tmp_path / "cache")
    more = random_ids(1, 5)
    expected = lm(more, cache=cache).logits
    for path in (tmp_path / "cache", STORED):
        loaded = lm.load_cache(path)
        assert loaded.sequences[0].ids.missing == 20 and is_back(loaded, 50, 54)
        assert_close(lm(more, cache=loaded).logits, expected, 1e-3)


def test_a_cache_from_eviction_alone_goes_on_and_recalls_once_it_is_given_its_text(tmp_path):
    tokens = asking(200, 50)
    lm = by_default("llama", 60, dtype=DOUBLE)
    cache = transformed("llama", 60, DOUBLE)(tokens[:, :150]).cache
    cache.save(tmp_path / "cache")
    for earlier in (cache, lm.load_cache(tmp_path / "cache")):
        assert_close(written(lm, tokens, cache=earlier), written(lm, tokens), 1e-9)
        assert is_back(earlier, 50, 54)
