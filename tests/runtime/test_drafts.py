"""Steps with drafts, against ``Engine.decode`` on the same tokens one at a time."""

import functools
import warnings
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sh_compile
from sh_compile import Plan
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from sh_compile.layout import Role
from sh_compile.runtime import Speculation, Speculator
from sh_compile.runtime.drafts import snapshot
from .. import copier, fake, sparse
from ..drafting import always_drafting, quoting
from ..models import transformed


def text(length, seed=0, vocab_size=50):
    return np.random.default_rng(seed).integers(1, vocab_size, length)


def prefilled(engine, prompts):
    cache = engine.prepare(None, prompts)
    engine.prefill(cache, prompts)
    return cache


def one_at_a_time(engine, prompts, replies):
    """Feed each row its reply. Return the cache, and the logits and spans after each token."""
    cache = prefilled(engine, prompts)
    seen = [[] for _ in replies]
    for index in range(max(map(len, replies))):
        tokens = [reply[index] if index < len(reply) else None for reply in replies]
        logits = engine.device.to_numpy(engine.decode(cache, tokens))
        for row, token in enumerate(tokens):
            if token is not None:
                seen[row].append((logits[row], cache.recalled[row], cache.evicted[row]))
    return cache, seen


def with_drafts(engine, prompts, replies):
    """The same with drafts. Also return the tokens that were drafted, and that were accepted."""
    cache = prefilled(engine, prompts)
    speculator = Speculator(always_drafting(engine), waits_for_all_rows=False)
    speculations = [Speculation(10**6, end_ids=()) for _ in replies]
    seen = [[] for _ in replies]

    def next_token(row):
        return next(iter(replies[row][len(seen[row]) :]), None)

    while rows := [row for row in range(len(replies)) if next_token(row) is not None]:
        tokens = list(map(next_token, range(len(replies))))
        with closing(speculator.decode(cache, tokens, speculations)) as step:
            while rows:
                for row, logits in zip(
                    rows, engine.device.to_numpy(step.logits(rows)), strict=True
                ):
                    seen[row].append((logits.copy(), cache.recalled[row], cache.evicted[row]))
                rows = [row for row in rows if step.accept(row, next_token(row))]
        cache.clone()  # it is whole between steps
    speculator.catch_up(cache, dict(enumerate(speculations)))
    return cache, seen, np.sum([speculation.use for speculation in speculations], 0)


def assert_no_trace(engine, prompts, replies, tolerance=1e-9):
    """Return the cache, and the number of tokens that were accepted and that were rejected."""
    plain, expected = one_at_a_time(engine, prompts, replies)
    cache, seen, (drafted, accepted) = with_drafts(engine, prompts, replies)
    close = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    for ours, theirs in zip(seen, expected, strict=True):
        assert [each[1:] for each in ours] == [each[1:] for each in theirs]
        close([each[0] for each in ours], [each[0] for each in theirs])
    assert cache.sequences == plain.sequences
    for ours, theirs in zip(cache.sequences, plain.sequences, strict=True):
        if theirs.index is not None:
            assert np.array_equal(ours.index.packed, theirs.index.packed)
    plain.storage.show(cache.storage.layout.groups[0].slots)
    cache.storage.show(cache.storage.layout.groups[0].slots)
    for tensor in cache.layout.tensors:
        if tensor.role in (Role.TALLY, Role.RESIDUALS, Role.RECURRENT, Role.POSITIONS):
            close(*(engine.device.to_numpy(x.state[tensor.name]) for x in (cache, plain)))
    return cache, accepted, drafted - accepted


ROW = st.tuples(st.integers(1, 300), st.integers(1, 150), st.integers(0, 99))


@settings(max_examples=40)
@given(st.lists(ROW, min_size=1, max_size=3), st.booleans())
def test_evictions_spans_and_restarts_come_where_they_would(rows, recall):
    engine = fake.engine(72, recall=recall, positions=160 if recall else None)
    # Some tokens end a message, at which a sequence restarts early.
    prompts = [text(length, seed, 200) * (text(length, seed, 30) > 1) for length, _, seed in rows]
    replies = [quoting(p, count, seed) for p, (_, count, seed) in zip(prompts, rows, strict=True)]
    assert_no_trace(engine, prompts, replies)


def test_the_fake_model_does_recall_and_restart_among_its_drafts():
    engine = fake.engine(72, recall=True, positions=256)
    prompt = text(200, vocab_size=250)
    cache, accepted, rejected = assert_no_trace(engine, [prompt], [quoting(prompt, 200)])
    _, (seen,) = one_at_a_time(engine, [prompt], [quoting(prompt, 200)])
    assert len({str(spans) for _, spans, _ in seen}) > 3
    assert cache.sequences[0].skipped and accepted > 50 and rejected > 10


def of_module(module, budget, **options):
    options = CompileOptions.checked(budget, backend="eager", **options)
    return build_model(analyse(module.double()), options)


double = functools.partial(transformed, dtype=torch.float64)
MODELS = {
    "tallies": lambda: double("rotary", 48, chunk=12),
    "counters": lambda: double("rotary", 48, policy="scissorhands"),
    "residuals and a plan": lambda: double("rotary", Plan([[40, 57], [66, 48]], 12), kv_bits=4),
    "spans and restarts": lambda: double("nano", 40, recall=True),
    "a ring": lambda: double("gemma2", 48, kv_bits=8, recall=True),
    "recurrent state": lambda: double("lfm2", 40, recall=True),
    "an indexer": lambda: of_module(sparse.decoder(run=3, layers=1), 40, recall=False),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_rejected_token_leaves_no_trace(name):
    prompts = [text(70), text(21, seed=1)]
    replies = [quoting(prompt, 60) for prompt in prompts]
    _, accepted, rejected = assert_no_trace(MODELS[name]().engine, prompts, replies)
    assert accepted > 20 and rejected > 5


@pytest.mark.parametrize("name", ["tallies", "a ring", "recurrent state"])
def test_it_would_leave_one_without_the_snapshot(name):
    prompt = text(30)
    with mock.patch.object(snapshot.Snapshot, "restore"), pytest.raises(AssertionError):
        assert_no_trace(MODELS[name]().engine, [prompt], [quoting(prompt, 30)])


def test_retrieval_heads_search_after_each_accepted_token():
    engine = of_module(copier.Copier(), 160).engine
    prompt = copier.words()[:330].numpy()
    reply = [*prompt[20:110], *prompt[200:230]]
    _, accepted, _ = assert_no_trace(engine, [prompt], [reply])
    _, (seen,) = one_at_a_time(engine, [prompt], [reply])
    assert len({str(spans) for _, spans, _ in seen}) > 3 and accepted > 60


def test_in_onnx_runtime(export_of, tmp_path):
    engine = sh_compile.load_onnx(export_of("llama", tmp_path)).engine
    prompts = [text(9), text(6, seed=1)]  # so short that rounding decides no eviction
    replies = [quoting(prompt, 15, seed=3) for prompt in prompts]
    _, accepted, rejected = assert_no_trace(engine, prompts, replies, tolerance=1e-4)
    assert accepted and rejected


def test_no_draft_passes_a_limit_that_the_reply_stays_within():
    engine = fake.engine(200, positions=100)
    prompt = np.tile(text(10), 9)
    _, accepted, _ = assert_no_trace(engine, [prompt], [prompt[:10].tolist()])
    assert accepted
    with pytest.raises(ValueError, match="would reach 101 tokens"):
        with_drafts(engine, [prompt], [prompt[:11].tolist()])


def test_the_warning_at_the_trained_length_still_comes():
    engine = transformed("gemma2", 48).engine
    prompt = np.tile(text(10), 25)
    with warnings.catch_warnings(action="error"):
        with_drafts(engine, [prompt], [prompt[:6].tolist()])
    with pytest.warns(UserWarning, match="256 positions"):
        with_drafts(engine, [prompt], [prompt[:9].tolist()])


def test_a_cache_that_holds_a_draft_cannot_be_copied():
    engine = always_drafting(fake.engine())
    cache = prefilled(engine, [np.tile(text(10), 2)])
    speculator = Speculator(engine, waits_for_all_rows=True)
    step = speculator.decode(cache, [int(text(10)[0])], [Speculation(99, ())])
    with pytest.raises(ValueError, match="holds drafted tokens"):
        cache.clone()
    step.close()
    assert cache.clone().seen == [20]
