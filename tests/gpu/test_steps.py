"""What a decode step asks of the device: copies, waits, captures and memory."""

import numpy as np
import pytest
import torch

from sh_compile.generation import CachePool
from sh_compile.layout import Role
from ..models import transformed
from ..promises import MAX_KL, mean_kl, random_ids
from . import standin
from .models import KINDS, on_gpu, shared_on_gpu

pytestmark = pytest.mark.gpu


def prefilled(lm, rows=2, tokens=30):
    return lm(random_ids(rows, tokens).to(lm.device)).cache


def decode(engine, cache, steps=1):
    """Take the engine's decode steps, and return the last one's logits."""
    for _ in range(steps):
        logits = engine.decode(cache, [3 + 7 * seen % 40 for seen in cache.seen])
    return logits


def assert_one_copy_one_replay_and_no_wait(lm, counted):
    cache = prefilled(lm)
    steps = 2 * lm.report.chunk  # which include evictions
    decode(lm.engine, cache, steps)
    launches = []
    for _ in range(steps):
        with counted() as seen:
            decode(lm.engine, cache)
        assert len(seen.uploads) == 1 and not seen.waits
        assert len(seen.replays) == 1 and not seen.captures
        launches.append(len(seen.launches))
    assert min(launches) <= 3  # the upload, and two copies of the logits


@pytest.mark.interpreted
@pytest.mark.parametrize("name", KINDS)
def test_a_step_is_one_copy_and_one_replay_with_no_wait(name, counted):
    assert_one_copy_one_replay_and_no_wait(shared_on_gpu(name), counted)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", {"kv_bits": 4}), ("gpt_oss", {"weight_bits": 4}), ("mixtral", {"weight_bits": 8})],
    ids=str,
)
def test_so_is_a_step_with_quantized_slots_or_experts(name, settings, counted):
    assert_one_copy_one_replay_and_no_wait(on_gpu(name, **settings), counted)


@pytest.mark.parametrize("name", KINDS)
def test_torch_finds_no_wait_in_a_step(name):
    """This is the check that real hardware can make too."""
    lm = shared_on_gpu(name)
    cache = prefilled(lm)
    decode(lm.engine, cache, 8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = decode(lm.engine, cache, 8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()
    assert None not in lm.engine.runner.cuda_graphs.captured.values()


@pytest.mark.parametrize("name", KINDS)
def test_two_caches_in_turn_capture_nothing_new(name, counted):
    lm, on_cpu = shared_on_gpu(name), transformed(name)
    caches = [prefilled(lm, tokens=tokens) for tokens in (30, 33)]
    first = [decode(lm.engine, cache) for cache in caches]
    with counted() as seen:
        logits = [decode(lm.engine, cache) for cache in caches * 100]
    assert not seen.captures and len(seen.replays) == 200

    references = [prefilled(on_cpu, tokens=tokens) for tokens in (30, 33)]
    expected = [decode(on_cpu.engine, cache) for cache in references * 10]
    assert mean_kl(torch.cat(first + logits[:18]).cpu(), torch.cat(expected)) <= MAX_KL


@pytest.mark.parametrize("name", KINDS)
def test_rows_that_join_and_leave_capture_nothing_new(name, counted):
    """As in the server, the batch is the first rows of one block of memory."""

    def serve(pool, sizes):
        for rows in sizes:
            pool.cache.resize(rows)
            yield decode(pool.engine, pool.cache)

    lm, on_cpu = shared_on_gpu(name), transformed(name)
    warming = [2, 3, 4]
    sizes = np.random.default_rng(0).integers(2, 5, 200).tolist()
    pool = CachePool(lm.engine, 4)
    logits = list(serve(pool, warming))
    with counted() as seen:
        logits += serve(pool, sizes)
    assert not seen.captures and len(seen.replays) == 200

    expected = list(serve(CachePool(on_cpu.engine, 4), warming + sizes[:37]))
    assert mean_kl(torch.cat(logits[:40]).cpu(), torch.cat(expected)) <= MAX_KL


def test_eviction_is_compiled_and_keeps_the_same_tokens():
    lm = on_gpu("llama", dtype=torch.float64)
    on_cpu = transformed("llama", dtype=torch.float64)
    tokens = random_ids(3, 60)
    mask = torch.arange(60) >= torch.tensor([[0], [4], [9]])  # two rows are due together
    cache = lm(tokens.cuda(), mask.cuda()).cache
    assert lm.engine.runner.evict.compiled
    assert torch.equal(cache.positions(1).cpu(), on_cpu(tokens, mask).cache.positions(1))


@pytest.mark.interpreted
@pytest.mark.skipif(standin.mode != "triton", reason="needs the stand-in's --triton")
@pytest.mark.parametrize("kv_bits", [None, 4])
@pytest.mark.parametrize("name", KINDS)
def test_no_step_allocates_as_much_as_a_layers_keys(name, kv_bits, counted):
    """The step's capture makes every allocation that its replays will use."""
    lm = on_gpu(name, 1024, torch.float16, kv_bits=kv_bits)
    cache, other = lm.new_cache(2), lm.new_cache(2)
    for each in (cache, other):
        each.storage.reserve(1024)
    decode(lm.engine, other)  # which compiles, and checks the kernels
    with counted() as seen:
        decode(lm.engine, cache, 2)
    keys = [t for t in cache.layout.tensors if t.role is Role.KEYS]
    size = max(cache.state[t.name].nbytes for t in keys)
    assert len(seen.captures) == 1
    assert not [event for event in seen.allocations if event.nbytes >= size]


@pytest.mark.parametrize("name", KINDS)
def test_the_chunks_of_a_long_prompt_are_replayed(name):
    lm = on_gpu(name)
    lm.engine.runner.first_tokens = 0
    tokens = random_ids(2, 100)
    logits = lm(tokens.cuda()).logits
    assert mean_kl(logits.cpu(), transformed(name)(tokens).logits) <= MAX_KL
    (captured,) = lm.engine.runner.cuda_graphs.captured.values()
    assert captured.inputs.tensors[0].shape == (2, lm.report.chunk)
