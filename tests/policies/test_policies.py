"""Each policy against a slow reference, and against full attention masked to what it kept."""

import copy
import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile import Plan
from sh_compile.policies import BIAS, H2O, Merge, Policy, Scissorhands, Slots, Window
from .. import plain
from ..models import original, transformed
from ..promises import assert_close, random_ids
from . import reference

POLICIES = ["merge", "scissorhands", "h2o", "window"]
DOUBLE = torch.float64
UNEVEN = ((20, 32), (28, 24))


def kept(cache, site):
    return [[p for p in head if p >= 0] for head in cache.positions(site)[0].tolist()]


@pytest.mark.parametrize(
    ("policy", "choose", "chunk"),
    [
        ("merge", reference.merge, 4),
        ("h2o", reference.h2o, 4),
        ("window", reference.window, 4),
        ("scissorhands", reference.scissorhands, 10),
        (Scissorhands(w=11, r=3, m=4), functools.partial(reference.scissorhands, w=11, r=3), 4),
        (Scissorhands(w=7, r=2, m=1), functools.partial(reference.scissorhands, w=7, r=2), 1),
    ],
    ids=["merge", "h2o", "window", "paper", "paper-short-history", "paper-one-at-a-time"],
)
@pytest.mark.parametrize("budgets", [((24, 24), (24, 24)), UNEVEN], ids=["uniform", "plan"])
def test_keeps_what_the_reference_keeps(policy, choose, chunk, budgets):
    tokens = random_ids(110)
    expected, held = reference.run(original("rotary", DOUBLE), tokens, choose, budgets, chunk)
    lm = transformed("rotary", Plan(budgets, chunk), DOUBLE, policy=policy)
    cache = lm.new_cache()
    for part, logits in zip(tokens.split(13), expected.split(13), strict=True):
        assert_close(lm(part[None], cache=cache).logits[0], logits, 1e-8)
        for site, heads in enumerate(held):
            assert kept(cache, site) == [steps[cache.seen[0] - 1] for steps in heads]


@pytest.mark.parametrize("policy", POLICIES[1:])
def test_dropping_is_full_attention_masked_to_the_kept_tokens(policy):
    lm = transformed("rotary", 24, DOUBLE, policy=policy)
    tokens = random_ids(1, 80)
    cache = lm.new_cache()
    visible = torch.zeros(2, 2, 80, 80, dtype=torch.bool)
    logits = []
    for t in range(80):
        logits.append(lm(tokens[:, t : t + 1], cache=cache).logits)
        for site in range(2):
            for head, positions in enumerate(kept(cache, site)):
                visible[site, head, t, positions] = True
    assert visible.sum(-1).max() == 24

    model = copy.deepcopy(original("rotary", DOUBLE))
    for block, mask in zip(model.blocks, visible.repeat_interleave(2, 1), strict=True):
        block.mixer.attend = functools.partial(
            F.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True
        )
    assert_close(torch.cat(logits, 1), model(tokens), 1e-10)


@functools.cache
def whole_run(policy, kv_bits):
    lm = transformed("rotary", 24, DOUBLE, policy=policy, kv_bits=kv_bits)
    return lm, lm(random_ids(1, 90)).logits[0]


@given(
    policy=st.sampled_from(POLICIES),
    kv_bits=st.sampled_from([None, 4]),
    cuts=st.sets(st.integers(1, 129), max_size=8),
    seed=st.integers(0, 1000),
)
def test_logits_depend_on_neither_splits_nor_padding_nor_neighbours(policy, kv_bits, cuts, seed):
    lm, expected = whole_run(policy, kv_bits)
    generator = torch.Generator().manual_seed(seed)
    tokens = random_ids(2, 130, seed=seed)
    mask = torch.stack([torch.randperm(130, generator=generator) < n for n in (90, seed % 131)])
    tokens[0, mask[0]] = random_ids(90)
    cache = lm.new_cache(2)
    cuts = sorted(cuts)
    calls = zip(tokens.tensor_split(cuts, 1), mask.tensor_split(cuts, 1), strict=True)
    logits = torch.cat([lm(*call, cache=cache).logits for call in calls], 1)
    assert_close(logits[0, mask[0]], expected, 1e-8)


@pytest.mark.parametrize("policy", POLICIES)
def test_slots_are_freed_on_the_schedule(policy):
    lm = transformed("rotary", 24, policy=policy, chunk=5)
    cache = lm.new_cache()
    for seen, token in enumerate(random_ids(50), 1):
        lm(token.view(1, 1), cache=cache)
        held = seen if seen <= 24 else 24 - 5 + 1 + (seen - 25) % 5
        assert [len(head) for head in kept(cache, 1)] == [held, held]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_slot_that_the_window_has_passed_is_freed_and_never_merged_into(policy):
    model = plain.Decoder(plain.windowed(30), layers=1).double()
    lm = sh_compile.transform(model, 24, policy, backend="eager", chunk=4)
    cache = lm(random_ids(1, 24)).cache
    met = 0
    for token in random_ids(24, 4, seed=1):
        passed = cache.seen[0] - 30
        before = kept(cache, 0)
        lm(token[None], cache=cache)
        for old, new in zip(before, kept(cache, 0), strict=True):
            expired = {p for p in old if p <= passed}
            freed = set(old) - set(new)
            assert len(freed) == 4 and (expired <= freed or freed <= expired)
            met += len(expired)
    assert met and cache.positions(0).min() >= 120 - 30 - 2 * 4


def test_merge_neither_folds_an_expired_slot_nor_folds_into_one():
    keys = torch.randn(1, 24, 8)
    positions = torch.arange(10, 34)[None]
    keys[0, 6], keys[0, 8] = keys[0, 1], keys[0, 0]  # twins, of which 0 and 1 have expired
    notes = {"bias": torch.zeros(1, 24)}
    seen = torch.tensor([34])
    slots = Slots(keys, keys, positions, torch.ones(1, 24, 1), notes, positions < 12, seen, 2, 2)
    dropped = torch.tensor([[0, 6]])
    assert Merge().absorb(replace(slots, expired=None), dropped).slots.tolist() == [[8, 1]]
    ((own, other),) = Merge().absorb(slots, dropped).slots.tolist()
    assert own == 0 and other not in (0, 1, 6)


class Largest(Policy):
    def importance(self, slots):
        return slots.values.norm(dim=-1)


def test_a_user_policy_is_one_small_class():
    model = original("rotary", DOUBLE)
    tokens = random_ids(60)

    def choose(slots, budget, n, seen):
        return reference.lowest(slots, n, lambda slot: round(float(slot.value.norm()), 12))

    expected, _ = reference.run(model, tokens, choose, [[16, 16]] * 2, 2)
    lm = transformed("rotary", 16, DOUBLE, policy=Largest())
    assert_close(lm(tokens[None]).logits[0], expected, 1e-8)


def test_a_policy_that_returns_the_wrong_shape_is_named():
    class Careless(Policy):
        def importance(self, slots):
            return slots.tally

    with pytest.raises(ValueError, match=r"Careless\(\).importance must return the shape"):
        transformed("rotary", 16, policy=Careless())(random_ids(1, 20))


def test_merging_accounts_for_every_token():
    cache = transformed("rotary", 24)(random_ids(1, 200)).cache
    counts = cache.state["g1_bias"].exp() * (cache.positions(1) >= 0)
    assert all(math.isclose(n, 200, rel_tol=1e-4) for n in counts.sum(-1).flatten().tolist())


@pytest.mark.parametrize("kind", [np.float64, torch.tensor])
def test_a_decay_may_be_any_kind_of_number(kind):
    policies = (type("Own", (H2O,), {"decay": decay})() for decay in (kind(0.5), 0.5))
    assert torch.equal(
        *(transformed("rotary", policy=p)(random_ids(1, 60)).logits for p in policies)
    )


class Lifted(Window):
    """Keeps a note of 2 for each slot that has been through an eviction."""

    def survey(self, slots):
        return dict.fromkeys(self.notes, torch.full_like(slots.keys[..., 0], 2))


def test_only_the_bias_is_added_to_the_scores():
    def logits(note):
        policy = type("Own", (Lifted,), {"notes": (note,)})()
        return transformed("rotary", policy=policy)(random_ids(1, 40)).logits

    plain_window = transformed("rotary", policy="window")(random_ids(1, 40)).logits
    assert torch.equal(logits("mine"), plain_window)
    assert torch.equal(logits(BIAS), logits("bias")) and not torch.allclose(
        logits(BIAS), plain_window
    )
    with pytest.raises(ValueError, match="note 'positions', but that name is taken"):
        logits("positions")
