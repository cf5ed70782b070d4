"""Both back ends on a CUDA device, against the CPU."""

import copy

import onnxruntime
import pytest
import torch

import sh_compile
from sh_compile.layout import StepInputs
from ..models import original, transformed
from ..promises import MAX_KL, mean_kl, random_ids

pytestmark = pytest.mark.gpu


def decoded(lm):
    tokens, cache = random_ids(2, 100).to(lm.device), lm.new_cache(2)
    logits = [lm(part, cache=cache).logits for part in tokens.split([40, *[1] * 60], 1)]
    assert all(x.device == lm.device for x in cache.state.values())
    return torch.cat(logits, 1).cpu()


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "lfm2"])
def test_torch(name, backend):
    lm = sh_compile.transform(copy.deepcopy(original(name)).cuda(), 24, backend=backend)
    assert mean_kl(decoded(lm), decoded(transformed(name))) <= MAX_KL


def test_a_step_never_waits_for_the_host():
    lm = sh_compile.transform(copy.deepcopy(original("llama")).cuda(), 24, backend="eager")
    cache = lm(random_ids(1, 30)).cache
    inputs = StepInputs(*(torch.tensor(x).cuda() for x in ([[5]], [30], [30], [1], [0])))
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = lm.engine.runner.step(inputs, cache.state)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


@pytest.mark.parametrize("options", [{}, {"enable_cuda_graph": 1}])
def test_onnx(options, tmp_path):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs the onnx-gpu extra")
    sh_compile.export_onnx(lm := transformed("llama"), tmp_path)
    exported = sh_compile.load_onnx(tmp_path, [("CUDAExecutionProvider", options)])
    assert exported.device.type == "cuda"
    assert mean_kl(decoded(exported), decoded(lm)) <= MAX_KL
