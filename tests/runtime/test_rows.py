"""What the scheduler can do with a cache's rows, against sequences that run alone."""

import functools
import math

import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile import Plan
from sh_compile.policies import H2O
from sh_compile.runtime import Sequence
from .. import plain
from ..models import original, transformed
from ..promises import assert_close, random_ids

DOUBLE = torch.float64
MODELS = {
    "4-bit plan": ("rotary", {"budget": Plan([[20, 28], [72, 24]], 4), "kv_bits": 4}),
    "ring": ("gemma2", {"policy": "scissorhands"}),
    "hybrid": ("lfm2", {}),
}
ROW = st.integers(0, 2)
LENGTH = st.integers(1, 45)
ACTIONS = st.tuples(
    st.sampled_from(["feed", "feed", "reset", "shrink", "copy", "adopt"]), ROW, ROW, LENGTH
)


@functools.cache
def model(name):
    return transformed(MODELS[name][0], dtype=DOUBLE, **MODELS[name][1])


@hypothesis.settings(max_examples=12)
@given(st.sampled_from(list(MODELS)), st.lists(ACTIONS, min_size=3, max_size=7))
def test_each_row_goes_on_as_its_own_tokens_would(name, actions):
    lm = model(name)
    histories = [[], [], []]
    cache = lm.new_cache(3)
    for seed, (action, row, other, length) in enumerate(actions):
        tokens = random_ids(3, length, seed=seed)
        if action == "feed":
            lm(tokens, (torch.arange(3) != other)[:, None].expand(3, length), cache)
            histories = [h + tokens[i].tolist() * (i != other) for i, h in enumerate(histories)]
        elif action == "reset":
            cache.clear_row(row, Sequence())
            histories[row] = []
        elif action == "shrink":
            cache.resize(row)
            cache.resize(3)
            histories[row:] = [[]] * (3 - row)
        elif action == "copy":
            cache.copy_rows([row], cache, [other])
            histories[row] = histories[other]
        else:  # from a cache that shows more slots, or fewer
            cache.copy_rows([row], lm(tokens[:1].repeat(1, 2)).cache, [0])
            histories[row] = tokens[0].tolist() * 2
    more = random_ids(3, 9, seed=99)
    for row, logits in enumerate(lm(more, cache=cache).logits):
        alone = lm(torch.tensor([histories[row] + more[row].tolist()]), logits_to_keep=9)
        assert_close(logits, alone.logits[0], 1e-6)
        assert cache.sequences[row] == alone.cache.sequences[0]


def test_rows_are_not_copied_from_another_models_cache():
    cache = transformed("rotary").new_cache()
    with pytest.raises(ValueError, match="another budget"):
        cache.copy_rows([0], transformed("rotary", 30).new_cache(), [0])
    assert cache.clone().seen == [0]


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_a_row_may_start_at_another_position(name):
    lm = transformed(name)
    tokens = random_ids(2, 24)
    starts = torch.tensor([[0], [101]])
    cache = lm.new_cache(2)
    cache.clear_row(1, Sequence(position=101))
    logits = torch.cat([lm(part, cache=cache).logits for part in tokens.split([22, 1, 1], 1)], 1)
    assert_close(logits, original(name)(tokens, position_ids=starts + torch.arange(24)).logits)
    assert cache.seen == [24, 24]
    assert torch.equal(cache.positions(0)[1], cache.positions(0)[0] + 101)


class Votes(H2O):
    def weights(self, queries):
        return (queries.next_eviction - queries.positions)[:, None, :]


@pytest.mark.parametrize("settings", [{"policy": Votes()}, {"policy": "h2o", "kv_bits": 4}])
@pytest.mark.parametrize("window", [8, 40, 1000])
def test_slots_and_evictions_follow_the_count_and_masks_the_position(window, settings):
    def biased(scores, distance):
        return (scores - 0.1 * distance).masked_fill(distance >= window, -math.inf)

    relative = plain.Decoder(plain.scored(biased), layers=1, learned=False).double()
    lm = sh_compile.transform(relative, 70 if window > 99 else 24, backend="eager", **settings)
    cache = lm.new_cache(2)
    cache.clear_row(1, Sequence(position=1001))
    logits = lm(random_ids(1, 130).repeat(2, 1), cache=cache).logits
    assert_close(logits[1], logits[0], 1e-9)
    held = cache.positions(0)
    assert torch.equal(held[1], torch.where(held[0] < 0, -1, held[0] + 1001))


def test_the_limit_is_on_positions_and_no_format_holds_a_late_start(tmp_path):
    lm = transformed("nano")
    sh_compile.export_onnx(lm, tmp_path / "export")
    cache = lm.new_cache()
    cache.clear_row(0, Sequence(position=plain.POSITIONS - 3))
    with pytest.raises(ValueError, match="position limit"):
        lm(random_ids(1, 4), cache=cache)
    with pytest.raises(ValueError, match="cannot be saved"):
        cache.save(tmp_path / "cache")
    with pytest.raises(ValueError, match="starts at position 0"):
        sh_compile.load_onnx(tmp_path / "export")(random_ids(1, 2), cache=cache)
