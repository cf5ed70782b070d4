"""Learned sparse attention: against the original until the cache is full, then a slow reference."""

import copy
import functools
import math
from unittest import mock

import onnx
import pytest
import torch

import sh_compile
from sh_compile import Plan, UnsupportedModelError
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.evaluation.calibration import calibrate_program
from sh_compile.evaluation.recording import record
from sh_compile.evaluation.retention import persistence
from sh_compile.frontend.hf.indexers import replace_indexers
from sh_compile.integrations.factory import build_model
from sh_compile.ops.selection import select_slots
from sh_compile.passes import describe_lowerings, pipeline, whole_sequence
from sh_compile.testing import assert_parity
from . import sparse, zoo
from .backends.onnx.cuda_kernels import without_a_kernel
from .models import original, transformed
from .policies import reference
from .promises import MAX_KL, assert_close, assert_recalls, assert_works, mean_kl, random_ids

slow = pytest.mark.slow
RUNS = [pytest.param(1, marks=slow), 3]


@functools.cache
def analysed(run, dtype=torch.float64):
    return analyse(sparse.decoder(run, layers=2 if dtype == torch.float64 else 1).to(dtype))


def built(program, budget=24, backend="eager", **settings):
    return build_model(program, CompileOptions.checked(budget, backend=backend, **settings))


def expected_logits(program, tokens, policy, budgets=((24, 24),)):
    return reference.run(program.source, tokens, getattr(reference, policy), budgets, 4)[0]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    ("policy", "budgets"),
    [("merge", ((24, 24), (20, 32))), ("h2o", ((24, 6), (9, 13))), ("window", ((8, 8), (8, 8)))],
)
def test_selects_among_the_slots_as_the_reference_does(run, policy, budgets):
    """The smallest budgets evict even from an unfinished run, or leave the indexer no choice."""
    program = analysed(run)
    tokens = random_ids(70)
    lm = built(program, Plan(budgets, 4), policy=policy)
    assert_close(
        lm(tokens[None]).logits[0], expected_logits(program, tokens, policy, budgets), 1e-8
    )


@pytest.mark.parametrize("run", RUNS)
def test_onnx_selects_as_the_reference_does(run, tmp_path):
    program = analysed(run, torch.float32)
    tokens = random_ids(70)
    sh_compile.export_onnx(built(program, policy="h2o"), tmp_path)
    exported = sh_compile.load_onnx(tmp_path)
    assert_works(program.source, exported, 24)
    assert_close(exported(tokens[None]).logits[0], expected_logits(program, tokens, "h2o"))
    assert not any(without_a_kernel(onnx.load(path)) for path in tmp_path.glob("*.onnx"))


def test_rounding_does_not_decide_where_a_run_is_cut():
    """Of the runs 0-2 and 3-5, position 1 is evicted. The third place goes to 3, and not to 5."""
    keys = torch.tensor([2, 2, 1, 1, 1 + 1e-6]).reshape(1, 1, 5, 1)
    positions = torch.tensor([[[0, 2, 3, 4, 5]]])
    one = torch.ones(1, 1, 1)
    taken = select_slots(one, keys, one, torch.tensor([[5]]), positions, selected=3, run=3)
    assert positions[0, 0, taken.flatten()].tolist() == [0, 2, 3]


def test_an_indexer_that_would_take_every_slot_is_left_out():
    lm = built(analysed(3, torch.float32), Plan([[6, 7]], 1), policy="window")
    layout = lm.engine.layout
    assert [t.shape for t in layout.tensors if t.field == "index_keys"] == [(1, 7, 6)]
    lowerings = describe_lowerings(lm.graph_module, layout)
    assert list(lowerings) == ["native kernel; ATen, for an indexer"]


def test_a_quantized_cache_selects_by_keys_that_are_not_quantized():
    program = analysed(3)
    tokens = random_ids(1, 24)
    rounded, exact = (built(program, kv_bits=bits)(tokens) for bits in (8, None))
    assert torch.equal(*(x.cache.state["g0_index_keys"] for x in (rounded, exact)))
    assert (rounded.logits - exact.logits).abs().median() < 0.02 * exact.logits.std()


def test_recall_and_saved_caches(tmp_path):
    lm = built(analysed(3), 40, recall=True)
    tokens = random_ids(1, 70)
    assert_recalls(lm)
    lm(tokens[:, :59]).cache.save(tmp_path / "cache")  # in the middle of a run
    resumed = lm(tokens[:, 59:], cache=lm.load_cache(tmp_path / "cache"))
    assert_close(resumed.logits, lm(tokens).logits[:, 59:], 1e-8)


def test_calibration_replays_the_indexer():
    program = analysed(3)
    tokens = random_ids(40)
    recordings = record(program, tokens[:24], torch.arange(1))[1]
    alone = pipeline.replay_sites(program.step, [r.inputs for r in recordings])
    replayed, _ = alone(*whole_sequence(alone, torch.arange(24), torch.arange(24)))
    assert_close(replayed, torch.cat([r.output.flatten(1) for r in recordings], 1), 1e-8)
    plan = calibrate_program(program, tokens, CompileOptions.checked(24, backend="eager"))
    assert_parity(program.source, built(program, plan))
    assert all(0 <= site.pivotal <= 1 for site in persistence(program, tokens))


def by_place(keys):
    return keys * (1 + torch.arange(keys.shape[1]))[:, None]


def windowed(mask, distances):
    return mask.masked_fill(distances > 100, -math.inf)


def softened(mask, distances):
    return mask.clamp_min(-5).masked_fill(distances < 0, -math.inf)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({"change": by_place}, "more than its run"),
        pytest.param({"activation": lambda x: x.relu() * -1}, "weighted sum of relu", marks=slow),
        pytest.param({"activation": torch.tanh}, "weighted sum of relu", marks=slow),
        pytest.param({"counts": lambda n, x: n + (x[:, :1, 0] > 99)}, "padding", marks=slow),
        pytest.param({"counts": lambda n, x: (n - 1).clamp_min(0)}, "padding", marks=slow),
        pytest.param({"mask": windowed}, "its window hides", marks=slow),
        pytest.param({"mask": softened}, "has not taken", marks=slow),
    ],
)
def test_other_indexers_are_refused(how, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        analyse(sparse.decoder(2, layers=1, **how))


def test_a_helper_that_only_shares_a_name_is_not_replaced():
    own = sparse.select_compression_indices

    @functools.wraps(own)
    def worst_from_1000_on(scores, counts, budget, group_size):
        late = torch.arange(scores.shape[1])[:, None] >= 1000
        return own(torch.where(late, -scores, scores), counts, budget, group_size)

    model = sparse.decoder(2, layers=1)
    replace_indexers(replaced := copy.deepcopy(model))
    assert "forward" in vars(replaced.blocks[0].mixer.indexer)
    with mock.patch.object(sparse, "select_compression_indices", worst_from_1000_on):
        replace_indexers(model)
        assert not any("forward" in vars(module) for module in model.modules())
        with pytest.raises(UnsupportedModelError):
            analyse(model)


@pytest.mark.parametrize(
    "name", ["hy_v4", *(pytest.param(n, marks=slow) for n in ("deepseek_v32", "qwen4_text"))]
)
def test_transformers_models_as_they_are(name):
    """``assert_parity`` settles ties, so this takes the first text that has none."""
    model = original(name)
    lm = transformed(name)

    def depends_on_length(tokens):
        whole = model(tokens).logits
        return any(
            (model(tokens[:, :n]).logits - whole[:, :n]).abs().max() > 1e-3 for n in (16, 20)
        )

    texts = (random_ids(1, 24, seed=seed) for seed in range(1, 9))
    tokens = next(text for text in texts if not depends_on_length(text))
    assert_close(lm(tokens).logits, model(tokens).logits)
    assert {site.mask for site in lm.report.sites} == {"indexer 8"}


@slow
def test_compiled_and_saved(tmp_path):
    model = original("qwen4_text")
    lm = transformed("qwen4_text", backend="inductor")
    expected = assert_works(model, lm, 24)
    lm.save_pretrained(tmp_path)
    assert mean_kl(assert_works(model, sh_compile.load(tmp_path), 24), expected) <= MAX_KL


@slow
def test_a_model_in_16_bits_is_exported_in_32(tmp_path):
    model = zoo.build("deepseek_v32").bfloat16()
    lm = sh_compile.transform(model, 24, backend="eager")
    sh_compile.export_onnx(lm, tmp_path, dtype=torch.float32)
    assert_parity(model.float(), sh_compile.load_onnx(tmp_path), random_ids(2, 24))
