"""The cache that users hold: its size, copies, files, and what happens when a call fails."""

import json
import pickle

import pytest
import safetensors
import safetensors.torch
import torch

import sh_compile
from sh_compile import Plan
from .. import zoo
from ..models import transformed
from ..promises import random_ids

SETTINGS = {
    "merge": ("llama", {}),
    "4-bit plan": ("llama", {"budget": Plan([[20, 28], [32, 24]], 4), "kv_bits": 4}),
    "paper, ring": ("gemma2", {"policy": "scissorhands"}),
    "hybrid": ("lfm2", {}),
}


@pytest.fixture(scope="module", params=SETTINGS)
def any_lm(request):
    name, settings = SETTINGS[request.param]
    return transformed(name, **settings)


@pytest.fixture(scope="module")
def lm():
    return transformed("llama")


def test_the_size_is_fixed_and_counts_every_byte(any_lm):
    cache = any_lm.new_cache(2)
    addresses = [x.data_ptr() for x in cache.state.values()]
    for length in (24, 3 * 24, 6 * 24):
        any_lm(random_ids(2, length), cache=cache, logits_to_keep=1)
        held = sum(x.untyped_storage().nbytes() for x in cache.state.values())
        assert held == cache.nbytes - 4 * sum(cache.seen) == 2 * any_lm.report.cache_bytes
    assert addresses == [x.data_ptr() for x in cache.state.values()]


def test_only_kv_heads_are_stored():
    lm = transformed("llama", 100, policy="window")
    layers = 2
    kv_heads = 2
    width = 16
    assert lm.new_cache().nbytes == layers * kv_heads * 100 * (2 * width * 4 + 4)


def test_positions_are_a_padded_copy():
    lm = transformed("llama", Plan([[20, 28], [24, 24]], 4))
    cache = lm(random_ids(2, 10), torch.arange(10) >= torch.tensor([[0], [7]])).cache
    cache.positions(0).zero_()
    rows = [[*range(n), *[-1] * (28 - n)] for n in (10, 3)]
    assert cache.positions(0).tolist() == [[row, row] for row in rows]
    with pytest.raises(ValueError, match="no attention site 2"):
        cache.positions(2)


def test_reordering_moves_every_part_of_the_state(any_lm):
    tokens = random_ids(3, 70)
    more = random_ids(3, 30, seed=1)
    order = torch.tensor([2, 0, 0])
    mask = torch.arange(70) >= torch.tensor([[0], [9], [30]])
    moved = any_lm(tokens, mask).cache
    fresh = any_lm(tokens[order], mask[order]).cache
    moved.reorder_cache(order)
    assert moved.sequences == fresh.sequences
    torch.testing.assert_close(
        *(any_lm(more, cache=cache).logits for cache in (moved, fresh)), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("length", [5, 70])
def test_a_loaded_cache_continues_identically(any_lm, length, tmp_path):
    cache = any_lm(random_ids(2, length)).cache
    more = random_ids(2, 40, seed=1)
    cache.save(tmp_path / "cache.safetensors")
    loaded = any_lm.load_cache(tmp_path / "cache.safetensors")
    assert torch.equal(any_lm(more, cache=loaded).logits, any_lm(more, cache=cache).logits)


def test_a_cache_for_something_else_is_refused(lm, tmp_path):
    cache = lm(random_ids(1, 40)).cache
    model = zoo.build("llama")
    cache.save(path := tmp_path / "cache.safetensors")
    model.model.layers[1].mlp.up_proj.weight[3, 3] += 1
    others = {
        "model": sh_compile.transform(model, 24, backend="eager"),
        "budget": transformed("llama", 25),
        "policy": transformed("llama", policy="h2o"),
        "chunk": transformed("llama", chunk=2),
        "kv_bits": transformed("llama", kv_bits=8),
    }
    for what, other in others.items():
        with pytest.raises(ValueError, match=f"another {what}"):
            other.load_cache(path)
        with pytest.raises(ValueError, match=f"another {what}"):
            other(random_ids(1, 1), cache=cache)


def test_a_bad_file_is_named(lm, tmp_path):
    lm(random_ids(1, 40)).cache.save(good := tmp_path / "good")
    with safetensors.safe_open(good, "pt") as file:
        header = file.metadata()
        tensors = safetensors.torch.load_file(good)
    (tmp_path / "truncated").write_bytes(good.read_bytes()[:-100])
    torch.save(tensors, tmp_path / "pickle")
    safetensors.torch.save_file(tensors, tmp_path / "weights")
    safetensors.torch.save_file(tensors, tmp_path / "newer", header | {"format_version": "99"})
    safetensors.torch.save_file(tensors, tmp_path / "rows", header | {"seen": json.dumps([1, 2])})
    causes = {"truncated": "truncated", "absent": "missing", "pickle": "not a saved cache"}
    causes |= {"weights": "not a file of the format", "newer": "newer format", "rows": "damaged"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name} .*{cause}"):
            lm.load_cache(tmp_path / name)


def test_a_failed_save_keeps_the_old_file(lm, tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("disk full")

    lm.new_cache().save(path := tmp_path / "cache")
    old = path.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.raises(OSError, match="disk full"):
        lm.new_cache().save(path)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [old]


def test_a_refused_call_leaves_the_cache_as_it_was(lm):
    cache = lm(random_ids(1, 40)).cache
    untouched = cache.clone()
    more = random_ids(1, 30)
    for bad in (torch.cat([more, torch.tensor([[999]])], 1), random_ids(2, 3)):
        with pytest.raises(ValueError, match=r"vocabulary|rows"):
            lm(bad, cache=cache)
    with pytest.raises(ValueError, match="cannot pin"):
        lm.generate(more, cache=cache, pin=24)
    assert torch.equal(lm(more, cache=cache).logits, lm(more, cache=untouched).logits)


def test_an_interrupted_cache_says_so(lm, monkeypatch, tmp_path):
    def interrupt(jobs):
        raise KeyboardInterrupt

    cache = lm.new_cache()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lm.engine.runner, "evict", interrupt)
        lm(random_ids(1, 40), cache=cache)
    uses = (
        lambda: lm(random_ids(1, 1), cache=cache),
        cache.clone,
        lambda: cache.save(tmp_path / "c"),
    )
    for use in uses:
        with pytest.raises(ValueError, match="half-updated"):
            use()


def test_a_cache_too_large_for_memory_is_refused_at_once():
    with pytest.raises(ValueError, match="lower the budget"):
        transformed("llama", 10**6).new_cache(10**5)


@pytest.mark.parametrize("settings", [{}, {"repack": True}, {"recall": True}], ids=str)
def test_a_cache_can_be_pickled(settings):
    lm = sh_compile.transform(zoo.build("llama"), 24, backend="eager", **settings)
    cache = lm(random_ids(1, 30)).cache
    more = random_ids(1, 9)
    copied = pickle.loads(pickle.dumps(cache))
    assert torch.equal(lm(more, cache=copied).logits, lm(more, cache=cache).logits)


@pytest.mark.parametrize("change", ["activation", "epsilon", "order", "kernels"])
def test_the_same_weights_in_another_graph_are_another_model(lm, change, tmp_path):
    settings = {"activation": {"hidden_act": "gelu"}, "epsilon": {"rms_norm_eps": 1e-5}}
    model = zoo.build("llama", "eager" if change == "kernels" else None, **settings.get(change, {}))
    if change == "order":
        model.model.layers = model.model.layers[::-1]
    other = sh_compile.transform(model, 24, backend="eager")
    assert other.engine.weights.fingerprint() == lm.engine.weights.fingerprint()
    (cache := lm(random_ids(1, 30)).cache).save(tmp_path / "cache")
    for use in (
        lambda: other.load_cache(tmp_path / "cache"),
        lambda: other(random_ids(1, 1), None, cache),
    ):
        if change == "kernels":  # another spelling of the same graph
            use()
        else:
            with pytest.raises(ValueError, match="another model"):
                use()
