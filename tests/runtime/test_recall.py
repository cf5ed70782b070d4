"""Recall, going back and restarts, against the original model and against fresh runs."""

import functools

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile import Plan
from .. import plain, zoo
from ..models import original, transformed
from ..promises import MAX_KL, assert_close, assert_rows_independent, mean_kl, random_ids

DOUBLE = torch.float64
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
MODELS = {
    "llama": ("llama", {"budget": 60}),
    "learned positions": ("gpt2", {"budget": 60, "policy": "h2o"}),
    "4-bit plan": ("rotary", {"budget": Plan([[20, 84], [72, 64]], 4), "kv_bits": 4}),
    "ring": ("gemma2", {"budget": 60, "policy": "scissorhands"}),
    "hybrid": ("lfm2", {"budget": 60, "policy": "window"}),
}
EACH = pytest.mark.parametrize("name", MODELS)


@functools.cache
def model(name, recall=True):
    return transformed(MODELS[name][0], dtype=DOUBLE, recall=recall, **MODELS[name][1])


def asking(length, at, seed=0):
    """A text [1, length] with rare tokens from ``at`` on, which ends in the first of them again."""
    tokens = random_ids(1, length, seed=seed, vocab=20)
    tokens[0, at : at + 8] = torch.arange(30, 38)
    tokens[0, -4:] = torch.arange(30, 34)
    return tokens


def written(lm, tokens, count=12, **options):
    """The logits [batch, count, vocabulary] of a greedy reply."""
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return torch.stack(lm.generate(tokens, max_new_tokens=count, **GREEDY, **options).logits, 1)


def is_back(cache, start, stop, row=0):
    return any(a <= start and stop <= b for a, b in cache.recalled[row])


@pytest.fixture
def stepped(monkeypatch):
    """Makes a list, which gets the number of tokens in each step of a model."""

    def watch(lm):
        counts = []
        step = lm.engine.runner.step
        spy = lambda given, state: counts.append(given.count.sum()) or step(given, state)  # noqa: E731
        monkeypatch.setattr(lm.engine.runner, "step", spy)
        return counts

    return watch


@EACH
def test_the_question_brings_its_span_back_within_the_budget(name):
    lm = model(name)
    tokens = asking(200, 50)
    cache = lm.new_cache()
    empty = cache.nbytes
    lm.generate(tokens, cache=cache, max_new_tokens=1, **GREEDY)
    assert is_back(cache, 50, 54)
    assert empty == model(name, False).new_cache().nbytes == cache.nbytes - 4 * 200


@EACH
def test_calls_never_recall_by_themselves(name):
    tokens = asking(200, 50)
    cache = model(name).new_cache()
    parts = [model(name)(part, cache=cache).logits for part in tokens.split([190, 6, 1, 1, 2], 1)]
    assert_close(torch.cat(parts, 1), model(name)(tokens).logits, 1e-5)
    assert cache.recalled == [[]]


@pytest.mark.parametrize("prompt", [10, 45, 59, 60])
def test_generate_is_exact_up_to_the_whole_budget(prompt):
    tokens = asking(prompt, 2)
    count = 61 - prompt
    expected = written(original("llama", DOUBLE), tokens, count)
    assert_close(written(model("llama"), tokens, count, pin=7), expected, 1e-5)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_recalled_slots_hold_what_the_original_makes_of_the_spans_alone(name):
    lm = transformed(name, 60, DOUBLE, recall=True)
    tokens = asking(200, 50)
    cache = lm(tokens, cache=lm.new_cache(pin=9)).cache
    lm.recall(cache, tokens[:, -6:])
    starts = [span.start for span in cache.sequences[0].recalled]
    span = lm.engine.layout.recall.span
    in_order = [i for start in sorted(starts) for i in range(start, start + span)]
    slots = [9 + starts.index(start) * span + i for start in sorted(starts) for i in range(span)]
    positions = torch.cat([torch.arange(4), cache.positions(0)[0, 0, slots]])
    assert positions.diff().gt(0).all() and positions[-1] < 200
    ids = tokens[:, [*range(4), *in_order]]
    alone = original(name, DOUBLE)(ids, attention_mask=ids >= 0, position_ids=positions[None])
    before = {name: x[:, :, : 9 + len(slots)].clone() for name, x in cache.state.items()}
    for number, layer in enumerate(alone.past_key_values.layers):
        assert_close(cache.state[f"g{number}_values"][:, :, slots], layer.values[:, :, 4:], 1e-5)
    lm(random_ids(1, 50), cache=cache)
    for name in (name for name in before if name.endswith(("keys", "values", "bias"))):
        assert torch.equal(cache.state[name][:, :, : 9 + len(slots)], before[name])


def test_a_long_quotation_is_followed():
    longer = zoo.build("llama", max_position_embeddings=2048)
    lm = sh_compile.transform(longer, 320, backend="eager", recall=True)
    tokens = random_ids(1, 1000, vocab=250)
    cache = lm.new_cache()
    missing = []

    def quote(row, so_far):
        at = len(so_far) - 1008
        if not is_back(cache, 38 + at, 39 + at):
            missing.append(at)
        return [int(tokens[0, 38 + at])]

    prompt = torch.cat([tokens, tokens[:, 30:38]], 1)
    lm.generate(prompt, cache=cache, max_new_tokens=200, prefix_allowed_tokens_fn=quote, **GREEDY)
    assert not missing


@EACH
def test_a_reply_depends_on_neither_neighbours_nor_padding(name):
    lm = model(name)
    rows = [asking(n, 20, seed=n)[0] for n in (300, 40, 250)]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    together = written(lm, pad(rows), 20, attention_mask=pad(rows) > 0, pin=[0, 2, 5])
    for logits, row, pin in zip(together, rows, [0, 2, 5], strict=True):
        assert_close(logits, written(lm, row[None], 20, pin=pin)[0], 1e-5)


def test_each_beam_is_what_its_own_tokens_would_give():
    lm = model("llama")
    tokens = asking(245, 50)
    options = {
        "num_beams": 3,
        "num_return_sequences": 3,
        "length_penalty": 0,
        "output_scores": True,
    }
    beams = lm.generate(
        tokens, max_new_tokens=20, return_dict_in_generate=True, **GREEDY, **options
    )
    for ids, score in zip(beams.sequences, beams.sequences_scores, strict=True):
        forced = written(
            lm, tokens, 20, prefix_allowed_tokens_fn=lambda _, x, i=ids: [int(i[len(x)])]
        )
        assert forced[0].log_softmax(-1)[range(20), ids[245:]].sum() == pytest.approx(
            float(score), abs=1e-3
        )


@hypothesis.settings(max_examples=8)
@given(st.sampled_from(list(MODELS)), st.lists(st.integers(-150, 300).filter(bool), max_size=3))
def test_crop_gives_what_a_fresh_run_gives(name, crops):
    lm = model(name)
    text = asking(290, 50)
    more = random_ids(1, 30, seed=1)
    cache = lm.new_cache(pin=3)
    text = lm.generate(text, cache=cache, max_new_tokens=9, **GREEDY)[:, :-1]
    for crop in [-1, *crops]:
        cache.crop(crop)
        text = torch.cat([text[:, :crop], more], 1)
        fresh = lm(text, cache=lm.new_cache(pin=3), logits_to_keep=30)
        assert_close(lm(more, cache=cache).logits, fresh.logits, 1e-5)
        assert cache.sequences == fresh.cache.sequences


@EACH
@pytest.mark.parametrize("change", ["edited", "shortened", "same"])
def test_another_history_gives_what_a_fresh_run_gives(name, change):
    lm = model(name)
    cache = model(name).new_cache()
    history = lm.generate(asking(200, 50), cache=cache, max_new_tokens=9, **GREEDY)
    history = history[:, : {"edited": 209, "shortened": 150, "same": 208}[change]].clone()
    history[0, 120] += change == "edited"
    assert_close(written(lm, history, cache=cache), written(lm, history), 1e-5)


def test_going_back_again_does_not_read_the_whole_history(stepped):
    lm = model("llama")
    history = asking(200, 50)
    cache = lm.new_cache()
    counts = stepped(lm)
    for _ in range(3):
        counts.clear()
        lm.generate(history, cache=cache, max_new_tokens=5, **GREEDY)
    assert sum(counts) < 100
    assert cache.nbytes > 2 * lm.new_cache().nbytes  # the checkpoint is counted


@pytest.mark.parametrize("recall", [False, True])
def test_one_row_serves_a_batch_of_questions(recall, stepped):
    lm = model("llama", recall)
    text = asking(200, 50)
    cache = lm(text).cache
    counts = stepped(lm)
    prompts = torch.cat([text.repeat(3, 1), random_ids(3, 10)], 1)
    together = written(lm, prompts, 2, cache=cache)
    assert cache.seen == [200] and sum(counts) < 200
    for logits, prompt in zip(together, prompts, strict=True):
        assert_close(logits, written(lm, prompt[None], 2, cache=cache.clone())[0], 1e-5)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(("name", "recall"), [("llama", True), ("llama", False), ("hybrid", False)])
def test_generate_goes_on_from_a_prompt_that_was_read(name, recall, saved, options, tmp_path):
    lm = model(name, recall)
    tokens = random_ids(2, 100)
    mask = torch.ones(2, 100, dtype=int)
    mask[1, :60] = 0
    cache = lm(tokens, mask).cache
    if saved:
        cache.save(tmp_path / "cache")
        cache = lm.load_cache(tmp_path / "cache")
    options = options | {"attention_mask": mask}
    assert_close(written(lm, tokens, cache=cache, **options), written(lm, tokens, **options), 1e-5)


def test_without_recall_that_reads_nothing_again(stepped):
    lm = model("llama", False)
    tokens = random_ids(1, 100)
    cache = lm(tokens).cache
    counts = stepped(lm)
    written(lm, tokens, 3, cache=cache)
    assert sum(counts) == 2


@pytest.mark.parametrize("name", ["gpt2", "llama", "lfm2"])
def test_past_the_limit_the_model_reads_its_first_and_newest_tokens(name):
    """Nothing is evicted here, so the original can say what follows each restart."""
    lm = transformed(name, 300, DOUBLE, recall=True)
    tokens = random_ids(1, 700)
    longest = lm.engine.bounds.longest
    logits = lm(tokens, cache=lm.new_cache(pin=6)).logits
    shown = []
    at = 0
    while at < 700:
        new = list(range(at, min(at + longest - len(shown), 700)))
        expected = original(name, DOUBLE)(tokens[:, shown + new]).logits
        assert_close(logits[:, new], expected[:, len(shown) :], 1e-5)
        at = new[-1] + 1
        shown = [*range(6), *range(at - longest // 3, at)]


@pytest.mark.parametrize("name", ["llama", "learned positions", "ring"])
def test_restarts_follow_from_the_tokens_alone(name):
    assert_rows_independent(model(name), 600)


@hypothesis.settings(max_examples=12)
@given(st.integers(0, 99), st.integers(1, 900), st.integers(1, 300))
def test_tokens_before_the_last_restart_need_no_reading(seed, length, keep):
    lm = model("llama")
    tokens = random_ids(1, length, seed=seed, vocab=70)
    tokens[tokens == 3] = lm.generation_config.eos_token_id
    whole = lm(tokens)
    short = lm(tokens, logits_to_keep=keep)
    assert_close(short.logits, whole.logits[:, -keep:], 1e-5)
    assert short.cache.sequences == whole.cache.sequences


def test_a_restart_falls_between_messages():
    lm = model("llama")
    tokens = random_ids(1, 250)
    tokens[0, [170, 239]] = lm.generation_config.eos_token_id
    row = lm(tokens).cache.sequences[0]
    assert (row.skipped, row.position) == (171 - 4, 4 + 250 - 171)
    assert (
        lm(tokens[:, :240]).cache.sequences[0].skipped
        == 0
        < lm(tokens[:, :241]).cache.sequences[0].skipped
    )


def test_no_step_passes_the_limit_and_spans_outlast_a_restart(monkeypatch):
    lm = transformed("nano", 40, recall=True)
    ends = []
    step = lm.engine.runner.step
    cache = lm.new_cache()
    spy = lambda given, state: ends.extend(given.start + given.count) or step(given, state)  # noqa: E731
    monkeypatch.setattr(lm.engine.runner, "step", spy)
    lm.generate(asking(10 * plain.POSITIONS, 50), cache=cache, max_new_tokens=1, **GREEDY)
    lm(random_ids(1, 2 * plain.POSITIONS), cache=cache)
    assert max(ends) == plain.POSITIONS and is_back(cache, 50, 53)


@pytest.mark.parametrize(("name", "bits"), [("llama", None), ("gemma2", 4), ("gpt2", 8)])
def test_an_export_recalls_and_pins_alike_and_shares_saved_caches(name, bits, tmp_path):
    lm = transformed(name, 60, recall=True, kv_bits=bits, policy="window")
    tokens = asking(400, 50)
    sh_compile.export_onnx(lm, tmp_path / "export")
    exported = sh_compile.load_onnx(tmp_path / "export")
    results = []
    for one, other in ((lm, exported), (exported, lm)):
        first = written(one, tokens, 1, cache=(cache := one.new_cache(pin=9)))
        cache.save(tmp_path / "cache")
        loaded = other.load_cache(tmp_path / "cache")
        assert loaded.sequences == cache.sequences and is_back(loaded, 50, 54)
        assert np.array_equal(loaded.sequences[0].ids.array, tokens[0])
        later = other(tokens[:, :60], cache=loaded).logits
        loaded.crop(100)
        results.append(torch.cat([first, later, other(tokens[:, :9], cache=loaded).logits], 1))
    assert mean_kl(*results) <= MAX_KL


def test_a_question_counts_though_the_cache_has_read_most_of_it():
    lm = model("llama")
    tokens = torch.cat([asking(200, 50), random_ids(1, 12, vocab=20)], 1)
    cache = lm(tokens[:, :-1]).cache
    written(lm, tokens, 1, cache=cache)
    assert is_back(cache, 50, 54) and not is_back(cache, 197, 199)


def test_copies_of_a_row_go_back_from_one_checkpoint(stepped):
    lm = model("llama")
    text = asking(200, 50)
    cache = lm(text).cache
    counts = stepped(lm)
    prompts = torch.cat([text[:, :199].repeat(2, 1), random_ids(2, 40) + 60], 1)
    for _ in range(2):
        counts.clear()
        logits = written(lm, prompts, 1, cache=cache)
    assert sum(counts) < 2 * 120 and cache.seen == [200]
    assert_close(logits, written(lm, prompts, 1), 1e-5)


def test_spans_stay_inside_a_sliding_window_or_a_warning_says_that_none_can():
    sliding = zoo.build("mistral", sliding_window=100, max_position_embeddings=1024)
    lm = sh_compile.transform(sliding, 60, backend="eager", recall=True)
    cache = lm.new_cache()
    oldest = []

    def look(so_far, logits):
        oldest.append(cache.seen[0] - int(cache.positions(0)[0, :, 4:28].min()))
        return logits

    written(lm, asking(300, 50), 150, cache=cache, logits_processor=[look])
    assert is_back(cache, 50, 54) and max(oldest) <= 100
    with pytest.warns(UserWarning, match="nothing back"):
        lm = sh_compile.transform(sliding, 128, backend="eager", recall=True)
    with pytest.warns(UserWarning, match="pass the pinned"):
        lm.new_cache(pin=3)


def test_odds_and_ends_that_users_try(tmp_path):
    lm = model("llama")
    tokens = asking(400, 50)
    lm.new_cache(pin=3).save(tmp_path / "empty")
    cache = lm.load_cache(tmp_path / "empty")
    assert lm.generate(tokens, cache=cache, **GREEDY).shape[1] == 420
    cache.crop(torch.tensor(300))
    assert_close(written(lm, tokens, cache=cache, pin=8), written(lm, tokens, pin=8), 1e-5)


def test_what_needs_recall_says_so():
    lm = model("llama", False)
    tokens = random_ids(1, 20)
    cache = lm(tokens).cache
    with pytest.raises(ValueError, match="recall=False"):
        lm.recall(cache, tokens)
    recalling = model("llama").new_cache()
    written(model("llama"), asking(200, 50), 1, cache=recalling)
    with pytest.raises(ValueError, match="another recall"):
        lm(tokens, cache=recalling)
    with pytest.raises(ValueError, match="no room for recall"):
        transformed("llama", 8, policy="window", chunk=3, recall=True)
    assert cache.seen == [20]
