"""Everything works under ``with torch.device("cuda")``, which changes where new tensors go."""

import copy

import pytest
import torch

import sh_compile
from ..models import original, transformed
from ..promises import MAX_KL, mean_kl, random_ids
from .models import KINDS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", KINDS)
def test_transform_and_forward(name):
    model = copy.deepcopy(original(name)).cuda()
    tokens = random_ids(2, 40)
    with torch.device("cuda"):
        logits = sh_compile.transform(model, 24, backend="eager")(tokens.cuda()).logits
        assert torch.empty(1).is_cuda
    assert mean_kl(logits.cpu(), transformed(name)(tokens).logits) <= MAX_KL


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_quantizing_saving_exporting_and_loading(device, tmp_path):
    model = copy.deepcopy(original("llama")).to(device)
    settings = {"kv_bits": 8, "weight_bits": 8, "recall": True}
    tokens = random_ids(2, 80)
    expected = transformed("llama", 60, **settings)(tokens).logits
    with torch.device("cuda"):
        lm = sh_compile.transform(model, 60, backend="eager", **settings)
        lm(tokens[:, :70].to(device)).cache.save(tmp_path / "cache")
        lm.save_pretrained(tmp_path / "saved")
        sh_compile.export_onnx(lm, tmp_path / "export")
        loaded = [sh_compile.load(tmp_path / "saved", device), sh_compile.load(tmp_path / "export")]
        for each in (lm, *loaded):
            cache = each.load_cache(tmp_path / "cache")
            logits = each(tokens[:, 70:].to(each.device), cache=cache).logits
            assert mean_kl(logits.cpu(), expected[:, 70:]) <= MAX_KL
