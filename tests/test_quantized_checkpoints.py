"""Checkpoints that come quantized: taken as they are, or refused with a remedy that works."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import sh_compile
from sh_compile.cli import main
from sh_compile.integrations.hub import load_model
from sh_compile.loading import LoadOptions
from sh_compile.loading.with_torch import open_budgeted
from sh_compile.ops.checkpoint_weights import pack_exactly, recover_blocks
from sh_compile.ops.quantized_weights import quantized_linear
from .promises import INPUTS_QUANTIZED, assert_close, mean_kl, random_ids
from .quantized import stored_matrices
from .quantized_checkpoints import load_in_bitsandbytes, save_compressed_tensors, save_gguf

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries have much to say
TOKENS = random_ids(2, 24)
EXACT = 1e-5  # scales that were rounded to bfloat16 would be a hundred times as far off
SETTINGS = {"budget": 24, "backend": "eager", "recall": False}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def layer_bits(lm):
    return [bits for bits, _ in stored_matrices(lm)]


@given(st.sampled_from([4, 8]), st.integers(1, 40), st.integers(1, 3), st.integers(-12, 4))
def test_integers_are_found_again_in_their_products(bits, outputs, blocks, power):
    most = 7 if bits == 4 else 127
    levels = torch.randint(-most, most + 1, (outputs, blocks, 32))
    levels[..., 5] = most if bits == 8 else torch.randint(-8, 8, (outputs, blocks))
    weight = (levels * (torch.randn(outputs, blocks, 1) * 2.0**power).half().float()).flatten(1)
    (stored,) = pack_exactly([recover_blocks(weight, bits)])
    assert torch.equal(quantized_linear(torch.eye(32 * blocks), *stored, outputs).T, weight)
    weight[-1, -1] = (weight[-1, -1] + 2.0**power) * 1.0001
    assert recover_blocks(weight, bits) is None


def test_compressed_tensors_on_every_back_end(tmp_path):
    save_compressed_tensors(tmp_path / "model", torch.float16)
    model = load(tmp_path / "model")
    lm = sh_compile.transform(model, **SETTINGS)
    assert model.model.layers[0].mlp.up_proj.weight_packed.dtype == torch.int32  # untouched
    assert lm.report.weight_bits == 4 and layer_bits(lm) == [4] * 4  # joined, and the head floats
    expected = load(tmp_path / "model")(TOKENS).logits
    assert_close(lm(TOKENS).logits, expected, EXACT)

    lm.save_pretrained(tmp_path / "saved")
    sh_compile.export_onnx(lm, tmp_path / "export")
    native = sh_compile.load(tmp_path / "saved", backend="inductor")
    for other in (native, sh_compile.load_onnx(tmp_path / "export")):
        assert 0 < mean_kl(other(TOKENS).logits, expected) < INPUTS_QUANTIZED
    model(TOKENS)  # at which the library replaces its layers
    with pytest.raises(ValueError, match="transform it again"):
        lm(TOKENS)


@pytest.mark.parametrize("has_run", [False, True])
def test_compressed_tensors_with_a_scale_for_each_output(has_run, tmp_path):
    save_compressed_tensors(tmp_path, num_bits=8, strategy="channel", group_size=None)
    model = load(tmp_path)
    expected = (model if has_run else load(tmp_path))(TOKENS).logits
    lm = sh_compile.transform(model, **SETTINGS)
    assert lm.report.weight_bits == 8
    assert_close(lm(TOKENS).logits, expected, EXACT)


def test_weight_bits_rounds_a_checkpoint_again_only_to_fewer_bits(tmp_path):
    for came, asked, expected in ((4, 8, [8, 4, 4, 4, 4, 8]), (8, 4, [8, 4, 4, 4, 4, 8])):
        save_compressed_tensors(tmp_path / str(came), num_bits=came)
        lm = sh_compile.transform(load(tmp_path / str(came)), **SETTINGS, weight_bits=asked)
        assert lm.report.weight_bits == 4 and layer_bits(lm) == expected
        assert ("factors" in lm.graph_module.code) == (asked < came)


MISFITS = {
    "zero points": {"symmetric": False},
    "groups of 16": {"group_size": 16},
    "3-bit ints": {"num_bits": 3},
    "activations": {"num_bits": 8, "inputs": {"strategy": "token", "dynamic": True}},
    "more than 16 bits": {"dtype": torch.float32},
}


@pytest.mark.parametrize("reason", MISFITS)
def test_other_schemes_are_refused_by_name(reason, tmp_path):
    save_compressed_tensors(tmp_path, **MISFITS[reason])
    with pytest.raises(sh_compile.UnsupportedModelError, match=f"compressed-tensors.*{reason}"):
        sh_compile.transform(load(tmp_path), **SETTINGS)


def assert_remedy_works(dense, expected, folder):
    dense.save_pretrained(folder)
    options = LoadOptions(compile_options=SETTINGS | {"weight_bits": 8})
    lm = open_budgeted(str(folder), options)
    assert mean_kl(lm(TOKENS).logits, expected) < INPUTS_QUANTIZED


def test_the_remedy_for_compressed_tensors(tmp_path):
    save_compressed_tensors(tmp_path / "model", symmetric=False)
    dense = load(tmp_path / "model", quantization_config=CompressedTensorsConfig(dequantize=True))
    sh_compile.transform(dense, **SETTINGS, weight_bits=8)
    assert_remedy_works(dense, load(tmp_path / "model")(TOKENS).logits, tmp_path / "dense")


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_is_refused_with_a_remedy(bits, tmp_path):
    model = load_in_bitsandbytes(tmp_path / "model", bits)
    remedy = r"bitsandbytes.*Load it afresh.*call model.dequantize\(\)"
    with pytest.raises(sh_compile.UnsupportedModelError, match=remedy):
        sh_compile.transform(model, **SETTINGS)
    expected = model(TOKENS).logits
    dense = load_in_bitsandbytes(tmp_path / "model", bits).dequantize()
    sh_compile.transform(dense, **SETTINGS, weight_bits=8)
    assert_remedy_works(dense, expected, tmp_path / "dense")


@pytest.mark.parametrize(("kind", "bits"), [("Q4_0", 4), ("Q8_0", 8)])
def test_a_gguf_file_is_taken_as_it_is(kind, bits, tmp_path):
    path = save_gguf(tmp_path / "model.gguf", kind, output="Q8_0")
    lm = open_budgeted(path, LoadOptions(compile_options=SETTINGS))
    assert lm.report.weight_bits == bits and layer_bits(lm) == [bits] * 5 + [8]
    assert_close(lm(TOKENS).logits, load_model(path, torch.float32)(TOKENS).logits, EXACT)


def test_a_gguf_file_from_the_command_line(tmp_path, capsys):
    """As in real files, a few matrices have other types."""
    path = save_gguf(tmp_path / "model.gguf", "Q4_0", ffn_down="Q4_1", attn_v="Q8_0")
    folder = str(tmp_path / "export")
    assert main(["export", path, "--budget", "24", "--no-recall", "-o", folder]) == 0
    expected = load_model(path, torch.float32)(TOKENS).logits
    assert mean_kl(sh_compile.load_onnx(folder)(TOKENS).logits, expected) < INPUTS_QUANTIZED
    assert main(["generate", folder, "--prompt", "A", "--max-new-tokens", "2"]) == 0


def test_other_gguf_files_are_refused(tmp_path):
    path = save_gguf(tmp_path / "model.gguf", "Q5_1")
    with pytest.raises(ValueError, match=r"in Q5_1.*weight_bits=8"):
        sh_compile.Session(path)
    lm = open_budgeted(path, LoadOptions(compile_options=SETTINGS | {"weight_bits": 8}))
    expected = load_model(path, torch.float32)(TOKENS).logits
    assert mean_kl(lm(TOKENS).logits, expected) < INPUTS_QUANTIZED
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "model.gguf").read_bytes()[:9000])
    for name, message in (
        ("cut.gguf", "not a whole GGUF model"),
        ("absent.gguf", "neither a file"),
    ):
        with pytest.raises(ValueError, match=message):
            open_budgeted(str(tmp_path / name), LoadOptions())
