"""The torch back end under torch.compile."""

import traceback

import pytest
import torch
from torch._dynamo.backends.registry import register_backend

import sh_compile
from sh_compile import Plan
from sh_compile.backends.torch import blocks, evictor
from sh_compile.testing import assert_parity
from ... import plain, zoo
from ...drafting import always_drafting
from ...generation.serving import Served, text
from ...models import original, transformed
from ...promises import MAX_KL, assert_close, assert_rows_independent, mean_kl, random_ids

COMPILED = []
GUARDED = []


@register_backend
def counting(gm, example_inputs):
    COMPILED.append(gm)
    return gm.forward


@register_backend
def guarded(gm, example_inputs):
    def run(*inputs):
        GUARDED.append(any("_dynamo" in f.filename for f in traceback.extract_stack(limit=8)))
        return gm(*inputs)

    return run


@pytest.fixture(autouse=True)
def _compiled_from_the_first_token(monkeypatch):
    monkeypatch.setattr("sh_compile.backends.torch.runner.FIRST_TOKENS", 0)


def test_a_short_first_prompt_does_not_wait_for_inductor(monkeypatch):
    monkeypatch.setattr("sh_compile.backends.torch.runner.FIRST_TOKENS", 30)
    monkeypatch.setattr(blocks.CompiledBlock, "_compile", lambda _, *given: counting(*given))
    lm = transformed("nano", backend="inductor")
    tokens = random_ids(1, 20)
    COMPILED.clear()
    first = lm(tokens).logits
    assert not COMPILED
    assert_close(lm(tokens).logits, first)
    assert COMPILED


def test_drafts_wait_for_compiled_code_and_compile_nothing(monkeypatch):
    monkeypatch.setattr("sh_compile.backends.torch.runner.FIRST_TOKENS", 30)
    monkeypatch.setattr(blocks.CompiledBlock, "_compile", lambda _, *given: counting(*given))
    engine = always_drafting(transformed("rotary", 200, backend="inductor").engine)

    def accepted(length, count):
        served = Served(engine, 1, isolate_failures=False)
        served.ask(0, text(length), count, suppress_tokens=range(3, 50))
        return [x for _ in range(count) for x in served.scheduler.step()][-1].draft_use.accepted

    assert not accepted(5, 30) and engine.runner.first_tokens == 25
    accepted(40, 1)
    COMPILED.clear()
    assert accepted(5, 100) and not COMPILED


@pytest.mark.slow
def test_the_ends_of_a_deep_model_are_not_compiled():
    COMPILED.clear()
    model = plain.rotary(layers=8)
    tokens = random_ids(2, 4)
    assert_close(sh_compile.transform(model, 24, backend="counting")(tokens).logits, model(tokens))
    assert len(COMPILED) == 2


def test_inductor_gives_the_logits_of_the_uncompiled_graph_and_updates_in_place():
    model = zoo.build("llama", num_hidden_layers=1)
    tokens = random_ids(2, 100)
    lm, eager = (sh_compile.transform(model, 24, backend=b) for b in ("inductor", "eager"))
    cache = lm.new_cache(2)
    addresses = [x.data_ptr() for x in cache.state.values()]
    logits = [lm(part, cache=cache).logits for part in tokens.split([70, *[1] * 30], 1)]
    assert_close(logits[0][:, :24], model(tokens[:, :24]).logits)
    assert mean_kl(torch.cat(logits, 1), eager(tokens).logits) <= MAX_KL
    assert addresses == [x.data_ptr() for x in cache.state.values()]


@pytest.mark.slow
def test_inductor_is_exact_until_full():
    assert_parity(original("llama"), transformed("llama", backend="inductor"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"budget": Plan([[20, 28], [32, 24]], 4), "kv_bits": 4}),
        ("llama", {"policy": "scissorhands"}),
        ("gemma2", {"kv_bits": 8, "policy": "window"}),
        ("llama", {"dtype": torch.bfloat16, "policy": "window"}),
        *((name, {}) for name in ("gpt2", "gemma2", "gpt_oss", "bloom", "deepseek_v3", "jamba")),
    ],
)
def test_inductor_on_other_forms(name, settings):
    compiled, eager = (transformed(name, backend=b, **settings) for b in ("inductor", "eager"))
    assert mean_kl(*(assert_rows_independent(lm, 96) for lm in (compiled, eager))) <= MAX_KL


@pytest.mark.parametrize("name", ["bloom", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_dynamo_traces_a_formula_on_the_scores(name):
    tokens = random_ids(2, 24)
    assert_close(
        transformed(name, backend="counting")(tokens).logits, original(name)(tokens).logits
    )


@pytest.mark.parametrize("rows", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_new_prompt_lengths_cause_no_recompilation(rows):
    lm = transformed("rotary", 150, backend="counting")
    COMPILED.clear()
    lm.generate(random_ids(rows, 30), max_new_tokens=2)
    warm = len(COMPILED)
    for length in range(1, 350, 7):
        lm.generate(random_ids(rows, length), max_new_tokens=3)
    assert 0 < warm == len(COMPILED)


def test_layers_are_compiled_once_and_so_is_each_size_of_group():
    def graphs(layers, budget):
        COMPILED.clear()
        lm = sh_compile.transform(plain.rotary(layers=layers), budget, backend="counting")
        lm(random_ids(2, 4))
        return len(COMPILED)

    plan = Plan([[20, 28], [32, 24], [36, 36], [24, 24], [28, 20]], 4)
    assert graphs(5, 24) == 3  # the first layer, the others, and the head
    assert graphs(5, plan) == 3 + 2  # groups of one head, and of two, apart from the layers


def test_decode_skips_the_guards_only_for_sizes_that_have_passed_them():
    lm, eager = (transformed("rotary", 70, backend=b) for b in ("guarded", "eager"))
    for rows in (2, 3, 2):
        tokens = random_ids(rows, 80)
        cache = lm(tokens[:, :60]).cache
        expected = eager(tokens).logits
        for at in range(60, 80):  # a step is shown 64 slots, and then 70
            GUARDED.clear()
            logits = lm(tokens[:, at : at + 1], cache=cache).logits
            assert mean_kl(logits, expected[:, at : at + 1]) <= MAX_KL
            assert not any(GUARDED) or at in (60, 64)
            assert any(GUARDED) or (rows, at) not in ((3, 60), (3, 64))


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        ("counting", {}),
        pytest.param("inductor", {}, marks=pytest.mark.slow),
        pytest.param("inductor", {"kv_bits": 4}, marks=pytest.mark.slow),
        pytest.param("aot_eager", {"policy": "scissorhands"}, marks=pytest.mark.slow),
    ],
)
def test_a_compiled_eviction_keeps_the_same_tokens(backend, settings, monkeypatch):
    monkeypatch.setattr(evictor, "SLOTS_TO_COMPILE", 0)
    lm, reference = (transformed("rotary", dtype=torch.float64, **settings) for _ in range(2))
    runner = lm.engine.runner
    tokens = random_ids(2, 70)
    runner.evict = evictor.Evictor(runner.layout, runner.evict.functions, backend, runner.device)
    ours = lm(tokens)
    theirs = reference(tokens)
    assert runner.evict.compiled
    assert torch.equal(ours.cache.positions(1), theirs.cache.positions(1))
    assert_close(ours.logits, theirs.logits)


def test_without_a_cpp_compiler_the_error_names_the_way_out():
    lm = transformed("rotary", backend="inductor")
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(RuntimeError, match=r'C\+\+ compiler.*backend="eager"'),
    ):
        lm(random_ids(1, 4))
