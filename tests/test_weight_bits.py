"""``weight_bits``, against the original with its weights quantized likewise."""

import copy
import gc
import weakref
from collections import Counter

import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

import sh_compile
from sh_compile.cli import main
from . import plain, zoo
from .models import original, transformed
from .ops.test_quantized_weights import widened
from .promises import INPUTS_QUANTIZED, assert_close, assert_rows_independent, mean_kl, random_ids
from .quantized import packed_tensors, quantized_likewise, stored_matrices, with_outliers

SLOW = [pytest.param(name, 4, marks=pytest.mark.slow) for name in ("llama", "lfm2")]


@pytest.mark.parametrize(("name", "bits"), [("llama", 8), ("gpt2", 4), ("mixtral", 8), *SLOW])
def test_every_back_end_is_the_model_quantized_likewise(name, bits, tmp_path, monkeypatch):
    tokens = random_ids(2, 24)
    lm = transformed(name, weight_bits=bits)
    expected = quantized_likewise(original(name), lm)(tokens).logits
    assert_close(lm(tokens).logits, expected)
    native = transformed(name, weight_bits=bits, backend="inductor")(tokens).logits
    assert 0 < mean_kl(native, expected) < INPUTS_QUANTIZED

    sh_compile.export_onnx(lm, tmp_path / "export")
    kinds = kinds_as_run(tmp_path, monkeypatch)
    stored = Counter(node.op_type for node in ir.load(tmp_path / "export/model.onnx").graph)
    assert kinds["MatMulNBits"] == stored["DequantizeLinear"] > 4 and not kinds["DequantizeLinear"]
    exported = sh_compile.load_onnx(tmp_path / "export")
    assert mean_kl(exported(tokens).logits, expected) < INPUTS_QUANTIZED
    assert exported.report.weight_bits == bits
    assert_rows_independent(exported, 60)


def kinds_as_run(folder, monkeypatch):
    """The operators that ONNX Runtime makes of an export's step, with our own options."""
    real = ort.InferenceSession

    def keeping(path, options, **others):
        if path.name == "model.onnx":
            options.optimized_model_filepath = str(folder / "optimised.onnx")
        return real(path, options, **others)

    with monkeypatch.context() as patch:
        patch.setattr(ort, "InferenceSession", keeping)
        sh_compile.load_onnx(folder / "export")
    return Counter(node.op_type for node in ir.load(folder / "optimised.onnx").graph)


def test_a_quantized_cache_is_not_quantized_again(tmp_path, monkeypatch):
    sh_compile.export_onnx(transformed("rotary", kv_bits=4, weight_bits=8), tmp_path / "export")
    kinds = kinds_as_run(tmp_path, monkeypatch)
    assert kinds["MatMulNBits"] and not kinds["QuantizeLinear"]


@pytest.mark.filterwarnings("ignore:ONNX Runtime lacks kernels")
@pytest.mark.parametrize("exported", [None, "float16"])
def test_a_model_in_bfloat16(exported, tmp_path):
    tokens = random_ids(2, 24)
    lm = transformed("llama", dtype=torch.bfloat16, weight_bits=8, backend="inductor")
    expected = quantized_likewise(original("llama", torch.bfloat16), lm).float()(tokens).logits
    sh_compile.export_onnx(lm, tmp_path, dtype=exported)
    for model in (lm, sh_compile.load_onnx(tmp_path)):
        assert mean_kl(model(tokens).logits, expected) < 3 * INPUTS_QUANTIZED


def test_no_float_copy_stays_and_a_tied_head_is_stored_once():
    model = zoo.build("llama", tie_word_embeddings=True)
    matrices = [weakref.ref(p.untyped_storage()) for p in model.parameters() if p.ndim > 1]
    numbers = sum(p.numel() for p in model.parameters() if p.ndim > 1)
    lm = sh_compile.transform(model, 24, backend="eager", weight_bits=8, recall=True)
    del model
    gc.collect()
    assert not any(matrix() for matrix in matrices)
    packed = {x.data_ptr(): x for x in lm.graph_module.buffers() if x.dtype == torch.uint8}
    assert numbers <= sum(x.numel() for x in packed.values()) < 1.03 * numbers
    assert lm.generate(random_ids(1, 60), max_new_tokens=3).shape == (1, 63)


class Angles(plain.Attention):
    """RoPE whose angles are a matmul with its frequencies, and a bias that is one too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, plain.HEAD // 2)[None])
        self.slopes = torch.nn.Parameter(torch.rand(1, plain.HEAD) / 100)

    def attend(self, q, k, v):
        positions = torch.arange(q.shape[2]).float()[:, None]
        learned = (0 * q[:, :, :, :1].sigmoid() + positions) @ self.frequencies
        q, k = (self.rotate(x, positions @ self.frequencies + learned) for x in (q, k))
        return super().attend(q, k, v + positions @ self.slopes)

    def rotate(self, x, angles):
        a, b = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def test_only_layers_are_quantized():
    model = plain.Decoder(Angles, layers=1, learned=False)
    lm = sh_compile.transform(model, 720, backend="eager", weight_bits=8)
    for name, weight in model.named_parameters():
        if name.endswith("weight") and weight.ndim == 2:
            weight.copy_(widened(weight, 8)[1])
    tokens = random_ids(1, 700)
    expected = model(tokens)
    del model  # whose edit would be refused
    gc.collect()
    assert_close(lm(tokens).logits, expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_large_outliers_in_the_activations_cost_little(bits, tmp_path):
    tokens = random_ids(2, 24)
    model = with_outliers(copy.deepcopy(original("llama")), times=100)
    expected = model(tokens).logits
    lm = sh_compile.transform(model, 24, backend="eager", recall=False, weight_bits=bits)
    without = transformed("llama", weight_bits=bits)
    assert mean_kl(lm(tokens).logits, expected) < 2 * mean_kl(without(tokens).logits, expected)
    if bits == 8:  # ONNX Runtime quantizes the inputs too
        sh_compile.export_onnx(lm, tmp_path)
        assert mean_kl(sh_compile.load_onnx(tmp_path)(tokens).logits, expected) < INPUTS_QUANTIZED


def test_the_last_layers_keep_8_bits_within_their_share():
    model = zoo.build("llama", num_hidden_layers=5)
    lm = sh_compile.transform(model, 24, backend="eager", recall=False, weight_bits=4)
    _, *layers, head = stored_matrices(lm)
    bits = [own for own, _ in layers]
    assert bits == sorted(bits) and bits[-1] == head[0] == 8
    counts = torch.tensor([matrix.numel() for _, matrix in layers])
    assert (counts * (torch.tensor(bits) + 0.5)).sum() / counts.sum() <= 4.8


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_the_arithmetic_of_the_model_changes_no_integer(name):
    """float64 stands for another machine, whose sums differ in their last bits."""
    narrow, wide = (
        transformed(name, dtype=dtype, weight_bits=4) for dtype in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(packed_tensors(narrow), packed_tensors(wide), rtol=0, atol=0)


def test_a_model_that_quantization_wrecks_is_refused_with_the_module():
    model = plain.rotary(layers=1)
    up, down = model.blocks[0].up, model.blocks[0].down
    for twins in (up.weight, up.bias):  # so that two large weights cancel
        twins[1] = twins[0]
    down.weight[:, :2] = torch.tensor([1e3, -1e3])
    with pytest.raises(sh_compile.UnsupportedModelError, match="Leave weight_bits out") as caught:
        sh_compile.transform(model, 24, backend="eager", weight_bits=8)
    assert caught.value.module == "blocks.0.down"


def test_a_change_to_the_original_is_noticed():
    lm = sh_compile.transform(model := plain.rotary(layers=1), 24, backend="eager", weight_bits=8)
    model.blocks[0].up.weight.mul_(2)
    with pytest.raises(ValueError, match="transform it again"):
        lm(random_ids(1, 5))


@pytest.mark.parametrize("bits", [None, 4])
def test_a_cache_belongs_to_its_own_quantization(bits):
    cache = transformed("rotary", weight_bits=8)(random_ids(1, 5)).cache
    assert transformed("rotary", weight_bits=8)(random_ids(1, 5), cache=cache).cache.seen == [10]
    with pytest.raises(ValueError, match="another model"):
        transformed("rotary", weight_bits=bits)(random_ids(1, 5), cache=cache)


@pytest.mark.parametrize("bits", [16, 8.0, "8", True])
def test_other_widths_are_refused(bits):
    with pytest.raises(ValueError, match="weight_bits must be None, 8 or 4"):
        sh_compile.transform(plain.rotary(), weight_bits=bits)


def test_from_the_command_line(folder_model, tmp_path, capsys):
    settings = ["--budget", "24", "--weight-bits", "4", "--backend", "eager"]
    assert main(["save", str(folder_model), *settings, "-o", str(tmp_path)]) == 0
    assert "4-bit weights" in str(sh_compile.load(tmp_path).report)
    assert main(["generate", str(tmp_path), "--prompt", "A", "--weight-bits", "8"]) != 0
    assert "its settings are fixed" in capsys.readouterr().err
