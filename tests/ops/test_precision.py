"""16-bit models, quantized caches, and models that other libraries have changed."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile.ops import quantize
from sh_compile.ops.matmul import by_group
from sh_compile.testing import assert_parity
from .. import plain, zoo
from ..models import original, transformed
from ..promises import assert_rows_independent, mean_kl, random_ids


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_keep_16_bit_keys(dtype):
    lm = transformed("llama", dtype=dtype)
    assert_parity(original("llama", dtype), lm)
    out = lm(random_ids(2, 100), torch.arange(100) >= torch.tensor([[0], [60]]))
    assert out.logits.dtype == dtype and out.logits.isfinite().all()
    assert out.cache.nbytes < 0.6 * transformed("llama").new_cache(2).nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_importance_neither_overflows_nor_stalls_in_20000_tokens(dtype):
    model = plain.Decoder(layers=1, learned=False).to(dtype)
    model.blocks[0].mixer.qkv.weight.zero_()  # every slot then draws the same attention
    tokens = random_ids(1, 20_000)
    budget = 256
    chunk = 100

    lm = sh_compile.transform(model, budget, "h2o", backend="eager", chunk=chunk)
    tally = lm(tokens, logits_to_keep=1).cache.state["g0_tally"]
    held = (
        t + 1 if t < budget else budget - chunk + 1 + (t - budget) % chunk for t in range(20_000)
    )
    assert math.isclose(tally[0, 0, 0, 0], sum(1 / n for n in held), rel_tol=1e-4)

    lm = sh_compile.transform(model, budget, backend="eager", chunk=chunk)
    out = lm(tokens, logits_to_keep=1)
    counts = out.cache.state["g0_bias"].exp() * (out.cache.positions(0) >= 0)
    assert math.isclose(counts[0, 0].sum(), 20_000, rel_tol=1e-3) and out.logits.isfinite().all()


@given(
    st.sampled_from([8, 4]), st.sampled_from([16, 24, 64, 80]), st.floats(-2, 3), st.integers(0, 99)
)
def test_packed_integers_stand_for_their_vectors(bits, width, magnitude, seed):
    generator = torch.Generator().manual_seed(seed)
    vectors = torch.randn(1, 2, 30, width, generator=generator) * 10**magnitude
    packed, scales = quantize.encode(vectors, bits)
    decoded = quantize.decode(packed, scales, bits, torch.float32)
    assert packed.dtype == torch.uint8 and packed.shape[-1] == width * bits // 8
    assert (decoded - vectors).norm() / vectors.norm() < {8: 0.012, 4: 0.13}[bits]

    queries, weights = (torch.rand(1, 2, 3, 5, n, generator=generator) for n in (width, 30))
    close = {"rtol": 0, "atol": 2e-3 * 10**magnitude}
    dots = by_group(queries, decoded.mT)
    mixed = by_group(weights, decoded)
    torch.testing.assert_close(quantize.dot(queries, packed, scales, bits), dots, **close)
    torch.testing.assert_close(quantize.mix(weights, packed, scales, bits), mixed, **close)


@pytest.mark.parametrize("width", [7, 24, 64])
def test_the_rotation_is_its_own_inverse(width):
    matrix = quantize.rotation(width)
    torch.testing.assert_close(matrix @ matrix, torch.eye(width, dtype=matrix.dtype))


@pytest.mark.parametrize("policy", ["merge", "scissorhands", "h2o", "window"])
@pytest.mark.parametrize(("bits", "most"), [(8, 1e-3), (4, 0.15)])
def test_a_quantized_cache_is_packed_and_close(policy, bits, most):
    lm = transformed("rotary", 24, torch.float64, policy=policy, kv_bits=bits)
    tokens = random_ids(2, 24)
    out = lm(tokens)
    assert 0 < mean_kl(out.logits, original("rotary", torch.float64)(tokens)) < most
    wide = [x for x in out.cache.state.values() if x.shape[-1] == plain.HEAD * bits // 8]
    assert [x.dtype for x in wide] == [torch.uint8] * 4
    assert_rows_independent(lm, 96)


def test_a_model_in_training_mode_runs_without_dropout():
    model = zoo.build("gpt2").train()
    lm = sh_compile.transform(model, 24, backend="eager")
    assert model.training
    assert_parity(model.eval(), lm)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("name", ["gpt2", "lfm2"])
def test_the_callers_mode_does_not_matter(name, mode):
    with mode():
        model = zoo.build(name)
        inside = sh_compile.transform(model, 24, backend="eager")
    for lm in (inside, sh_compile.transform(model, 24, backend="eager")):
        assert_parity(original(name), lm)
        assert {p.data_ptr() for p in lm.parameters()} == {p.data_ptr() for p in model.parameters()}


def test_lora():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(zoo.build("llama"), config).eval()
    lm = sh_compile.transform(model, 24, backend="eager")
    tokens = random_ids(1, 20)
    assert mean_kl(lm(tokens).logits, model(tokens).logits) < 1e-8
    assert mean_kl(lm(tokens).logits, original("llama")(tokens).logits) > 1e-2

    torch.manual_seed(1)
    model.add_adapter("other", config)
    model.set_adapter("other")
    other = sh_compile.transform(model, 24, backend="eager")
    model.set_adapter("default")
    cache = sh_compile.transform(model, 24, backend="eager")(tokens).cache
    model.set_adapter("other")
    with pytest.raises(ValueError, match="another model"):
        other(tokens, cache=cache)


def test_weights_quantized_with_torchao(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    model = zoo.build("llama")
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    lm = sh_compile.transform(model, 24, backend="eager")
    assert_parity(model, lm)
    lm(random_ids(1, 30)).cache.save(tmp_path / "cache")
    assert lm.load_cache(tmp_path / "cache").seen == [30]


def test_an_offloaded_model_is_pointed_to_sharding():
    import accelerate

    model = accelerate.cpu_offload(zoo.build("llama"), execution_device=torch.device("cpu"))
    with pytest.raises(sh_compile.UnsupportedModelError, match=r"mesh=mesh"):
        sh_compile.transform(model)
