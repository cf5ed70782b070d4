"""The Triton kernels against ATen, their check at first use, and whole models that have them."""

import importlib.util

import pytest
import torch

import sh_compile
from sh_compile import Plan
from sh_compile.kernels import FUSED_ATTENTION, TRITON_EXPERT_LINEAR, TRITON_LINEAR
from sh_compile.kernels.gpu import attention, check, linear
from sh_compile.kernels.operands import attend_in_aten
from sh_compile.ops.quantized_weights import quantize_matrix, quantized_linear
from sh_compile.policies import H2O, Scissorhands
from ..kernels import triton_cases
from ..kernels.triton_cases import NAMED_CASES, AttentionCase, LinearCase, attention_operands, on
from ..models import transformed
from ..promises import MAX_KL, assert_close, mean_kl, random_ids
from .models import decoded, on_gpu

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.interpreted,
    pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton"),
    # ATen would give the right results in a kernel's place, and nothing would be tested.
    pytest.mark.filterwarnings("error:the Triton kernel"),
]
TRITON = "Triton kernel"


@pytest.fixture
def unchecked(monkeypatch):
    """No variant has been used yet, and what this test finds is forgotten."""
    monkeypatch.setattr(check, "_verdicts", {})


@pytest.mark.parametrize("name", NAMED_CASES)
def test_attention_passes_its_check_and_equals_aten(name):
    triton_cases.check_attention(NAMED_CASES[name], "cuda")
    FUSED_ATTENTION(*on("cuda", attention_operands(NAMED_CASES[name])))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 4), (torch.float16, 8)], ids=str)
@pytest.mark.parametrize("rows", [2, 70])
def test_weights_pass_their_check_and_equal_aten(dtype, bits, rows):
    for experts in (0, 3):
        case = LinearCase(dtype, bits, rows, inputs=300, outputs=70, experts=experts, seed=0)
        triton_cases.check_linear(case, "cuda")
    x = torch.randn(rows, 300, dtype=dtype, device="cuda")
    packed, scales = on("cuda", quantize_matrix(torch.randn(70, 300), bits))
    chosen = torch.zeros(rows, dtype=torch.int64, device="cuda")
    by_expert = TRITON_EXPERT_LINEAR(x, packed[None], scales[None], 70, chosen)
    torch.testing.assert_close(by_expert, TRITON_LINEAR(x, packed, scales, 70))


def test_random_shapes():
    triton_cases.check_random_cases("cuda", examples=12)


def test_a_row_gets_the_same_bits_in_any_batch():
    whole = attention_operands(AttentionCase(rows=2, older=600))
    per_row = ("query", "query_positions", "key_positions", "bias", "tally", "weights", "fade")
    alone = whole._replace(
        **{name: getattr(whole, name)[1:] for name in per_row},
        keys=[whole.keys[0][1:]],
        values=[whole.values[0][1:]],
    )
    in_batch = FUSED_ATTENTION(*on("cuda", whole))
    for ours, expected in zip(FUSED_ATTENTION(*on("cuda", alone)), in_batch, strict=True):
        assert torch.equal(ours, expected[1:])


def test_nan_reaches_the_output_of_its_own_query():
    operands = attention_operands(AttentionCase(formula="soft cap"))
    operands.query[0, 1, 0] = torch.nan
    output = FUSED_ATTENTION(*on("cuda", operands))[0]
    assert output.isnan().all(-1).tolist() == [[False, True, False, False, False, False]]


def test_operands_that_do_not_fit_are_refused():
    operands = on("cuda", attention_operands(AttentionCase()))
    with pytest.raises(RuntimeError, match="bias has the wrong type or shape"):
        FUSED_ATTENTION(*operands._replace(bias=operands.bias[..., 1:]))
    weight = on("cuda", quantize_matrix(torch.ones(5, 64), 8))
    with pytest.raises(RuntimeError, match="packed has the wrong type or shape"):
        TRITON_LINEAR(torch.ones(1, 64, device="cuda"), *weight, 33)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("result", ["output", "tally", "log_sum"])
def test_a_kernel_that_is_slightly_wrong_is_not_used(result, monkeypatch):
    launch = attention.attend_in_triton

    def wrong(*args):
        results = launch(*args)
        return results._replace(**{result: 1.02 * getattr(results, result)})

    monkeypatch.setattr(attention, "attend_in_triton", wrong)
    operands = on("cuda", attention_operands(AttentionCase()))
    with pytest.warns(UserWarning, match="slower code runs.*differs from ATen"):
        ours = FUSED_ATTENTION(*operands)
    torch.testing.assert_close(ours, tuple(attend_in_aten(operands)))
    FUSED_ATTENTION(*operands)  # which does not warn again


@pytest.mark.usefixtures("unchecked")
def test_each_type_and_each_kind_of_step_is_checked_once(monkeypatch):
    tried = []
    monkeypatch.setattr("sh_compile.kernels.gpu.trials.try_attention", lambda *x: tried.append(x))
    different = [
        AttentionCase(),
        AttentionCase(torch.bfloat16),
        AttentionCase(tokens=30),
        AttentionCase(has_bias=False),
        AttentionCase(formula="soft cap"),
    ]
    for case in [*different, AttentionCase(rows=2, heads=3, older=9), AttentionCase(tokens=21)]:
        FUSED_ATTENTION(*on("cuda", attention_operands(case)))
    assert len(tried) == len(different)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("flaw", ["does not compile", "is wrong"])
def test_aten_multiplies_if_the_kernel_for_weights(flaw, monkeypatch):
    def flawed(launch):
        def run(*args):
            if flaw == "does not compile":
                raise OSError("ptxas is missing")
            return launch(*args).roll(1, 1)

        return run

    for name in ("linear_in_triton", "expert_linear_in_triton"):
        monkeypatch.setattr(linear, name, flawed(getattr(linear, name)))
    x = torch.randn(3, 70)
    weight = quantize_matrix(torch.randn(40, 70), 4)
    expected = quantized_linear(x, *weight, 40)
    packed, scales = on("cuda", weight)
    with pytest.warns(UserWarning, match="quantized weights is not used"):
        assert_close(TRITON_LINEAR(x.cuda(), packed, scales, 40).cpu(), expected)
    experts = torch.zeros(3, dtype=torch.int64, device="cuda")
    with pytest.warns(UserWarning, match="quantized experts is not used"):
        ours = TRITON_EXPERT_LINEAR(x.cuda(), packed[None], scales[None], 40, experts)
    assert_close(ours.cpu(), expected)


@pytest.mark.usefixtures("unchecked")
def test_an_unchecked_kernel_is_never_captured():
    operands = on("cuda", attention_operands(AttentionCase(formula="ALiBi")))
    expected = attend_in_aten(operands)
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="being captured"), torch.cuda.graph(graph):
        ours = FUSED_ATTENTION(*operands)
    graph.replay()
    torch.testing.assert_close(ours, tuple(expected))
    FUSED_ATTENTION(*operands)  # which is checked now, and does not warn


class Squares(H2O):
    def votes(self, probabilities, queries):
        return probabilities.square()


MODELS = {
    "dense": ("llama", {}),
    "Scissorhands": ("llama", {"policy": Scissorhands(w=20)}),
    "8-bit slots": ("llama", {"kv_bits": 8, "policy": "h2o"}),
    "4-bit slots in a plan": ("llama", {"kv_bits": 4, "budget": Plan([[20, 28], [24, 24]], 4)}),
    "a window past the budget": ("mistral", {"budget": 6, "policy": "h2o"}),
    "a ring and a soft cap": ("gemma2", {}),
    "a ring at 4 bits": ("gemma2", {"kv_bits": 4}),
    "ALiBi": ("bloom", {}),
    "ALiBi from a table": ("mpt", {"policy": "window"}),
    "sinks, and 4-bit experts": ("gpt_oss", {"weight_bits": 4}),
    "latents": ("deepseek_v3", {}),
    "8-bit weights": ("llama", {"weight_bits": 8}),
}


def uncompiled(lm):
    """Keep the kernels and the CUDA graphs, but spare Inductor, which has tests of its own."""
    runner = lm.engine.runner
    runner._variant = lambda rows, tokens: runner.uncompiled
    runner.evict.worth_compiling.clear()
    return lm


def assert_same_past_eviction(lm, on_cpu):
    logits, _ = decoded(lm, prompt=34, steps=8)
    expected, _ = decoded(on_cpu, prompt=34, steps=8)
    assert mean_kl(logits, expected) <= MAX_KL
    if lm.report.kv_bits is None:
        exact = min(lm.engine.layout.budgets)
        assert_close(logits[:, :exact], expected[:, :exact])


def lowerings(lm):
    return {site.lowering for site in lm.report.sites}


@pytest.mark.parametrize("case", MODELS)
def test_a_model_has_the_kernels_and_matches_the_cpu(case):
    name, settings = MODELS[case]
    lm = uncompiled(on_gpu(name, **settings))
    code = lm.engine.runner.graph.code
    assert lowerings(lm) == {TRITON} and "attend" not in code
    assert ("triton_linear" in code) == ("weight_bits" in settings) and "rounded_" not in code
    assert_same_past_eviction(lm, transformed(name, **settings))
    assert None not in lm.engine.runner.cuda_graphs.captured.values()


def test_under_inductor():
    settings = {"kv_bits": 4, "weight_bits": 8, "policy": Scissorhands(w=20)}
    lm = on_gpu("gemma2", **settings)
    lm.engine.runner.first_tokens = 0
    assert_same_past_eviction(lm, transformed("gemma2", **settings))


def test_padding_changes_no_row():
    tokens = random_ids(2, 30)
    mask = torch.arange(30) >= torch.tensor([[0], [13]])
    logits = uncompiled(on_gpu("gemma2"))(tokens.cuda(), mask.cuda()).logits.cpu()
    assert logits.isfinite().all()
    assert mean_kl(logits[mask], transformed("gemma2")(tokens, mask).logits[mask]) <= MAX_KL


def test_a_site_that_the_kernel_cannot_serve_keeps_aten_and_the_report_says_so():
    lm = uncompiled(on_gpu("llama", policy=Squares()))
    assert "ATen, for the policy's own votes" in str(lm.report) and TRITON not in str(lm.report)
    assert_same_past_eviction(lm, transformed("llama", policy=Squares()))


def test_a_folder_from_a_cpu_gets_the_kernels_on_a_gpu(unchecked, request):
    folder = request.config.rootpath / "tests/stored/model-1-rounded"
    lm = uncompiled(sh_compile.load(folder, device="cuda:0", backend="inductor"))
    assert lowerings(lm) == {TRITON}
    logits, _ = decoded(lm, prompt=34, steps=4)
    expected, _ = decoded(sh_compile.load(folder, backend="eager"), prompt=34, steps=4)
    assert mean_kl(logits, expected) <= 0.01
    used = {type(key[1]) for key, passed in check._verdicts.items() if passed}
    assert used == {attention.Variant, linear.Variant}
