"""Both back ends on a CUDA device, against the CPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch

import sh_compile
from sh_compile.layout import StepInputs
from ..models import original, transformed
from ..promises import MAX_KL, assert_close, mean_kl, random_ids

pytestmark = pytest.mark.gpu
needs_provider = pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs the onnx-gpu extra",
)
# Past 256 slots, ONNX Runtime sorts with another kernel.
SETTINGS = [
    *({"policy": policy, "budget": 320} for policy in ("merge", "scissorhands", "h2o", "window")),
    {"budget": 24, "kv_bits": 8},
    {"budget": 320, "kv_bits": 4},
]


def on_gpu(name, budget=24, dtype=torch.float32, **settings):
    return sh_compile.transform(copy.deepcopy(original(name, dtype)).cuda(), budget, **settings)


def decoded(lm, prompt=40, seed=0):
    """The logits of a prompt and of 60 decode steps, and the positions that are left."""
    tokens = random_ids(2, prompt + 60, seed=seed).to(lm.device)
    cache = lm.new_cache(2)
    logits = [lm(part, cache=cache).logits for part in tokens.split([prompt, *[1] * 60], 1)]
    assert all(x.device == lm.device for x in cache.state.values())
    return torch.cat(logits, 1).cpu(), cache.positions(0).cpu()


def assert_same(lm, on_cpu, budget=24):
    (logits, held), (expected, wanted) = (decoded(x, 16 + budget) for x in (lm, on_cpu))
    assert mean_kl(logits, expected) <= MAX_KL
    if lm.report.kv_bits is None:
        assert_close(logits[:, :budget], expected[:, :budget])
    if lm.report.policy.startswith("Window"):  # all ties, which rounding cannot flip
        assert torch.equal(held, wanted)


def exported(lm, folder, **options):
    sh_compile.export_onnx(lm, folder)
    return sh_compile.load_onnx(folder, [("CUDAExecutionProvider", options)])


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "lfm2"])
def test_torch(name, backend):
    assert_same(on_gpu(name, backend=backend), transformed(name))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_torch_with_other_settings(settings):
    assert_same(on_gpu("llama", **settings), transformed("llama", **settings), settings["budget"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    logits, _ = decoded(on_gpu("llama", 128, dtype))
    assert mean_kl(logits, original("llama")(random_ids(2, 100)).logits) <= MAX_KL


def test_tf32_is_no_reason_to_refuse(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert mean_kl(decoded(on_gpu("llama"))[0], decoded(transformed("llama"))[0]) <= MAX_KL


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
def test_generate(options):
    tokens = random_ids(2, 40)
    options = options | {"max_new_tokens": 30, "do_sample": False}
    expected = transformed("llama").generate(tokens, **options)
    assert torch.equal(on_gpu("llama").generate(tokens.cuda(), **options).cpu(), expected)


def test_a_saved_cache_moves_between_devices(tmp_path):
    lm = on_gpu("llama", backend="eager")
    on_cpu = transformed("llama")
    tokens = random_ids(2, 50)
    lm(tokens[:, :40].cuda()).cache.save(tmp_path / "cache")
    logits = on_cpu(tokens[:, 40:], cache=on_cpu.load_cache(tmp_path / "cache")).logits
    assert mean_kl(logits, on_cpu(tokens).logits[:, 40:]) <= MAX_KL


def test_a_step_never_waits_for_the_host():
    lm = on_gpu("llama", backend="eager")
    cache = lm(random_ids(1, 30)).cache
    inputs = StepInputs(*(torch.tensor(x).cuda() for x in ([[5]], [30], [30], [1], [0])))
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = lm.engine.runner.step(inputs, cache.state)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


def assert_threads_may_share(lm):
    alone = [decoded(lm, seed=seed)[0] for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: decoded(lm, seed=seed)[0], range(8)))
    assert_close(torch.stack(together), torch.stack(alone))


def test_threads_may_share_cuda_graphs():
    assert_threads_may_share(on_gpu("llama"))


@needs_provider
@pytest.mark.parametrize("options", [{}, {"enable_cuda_graph": 1}], ids=str)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "lfm2"])
def test_onnx(name, options, tmp_path):
    lm = exported(transformed(name), tmp_path, **options)
    assert lm.device.type == "cuda"
    assert_same(lm, transformed(name))


@needs_provider
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_onnx_with_other_settings(settings, tmp_path):
    lm = transformed("llama", **settings)
    assert_same(exported(lm, tmp_path), lm, settings["budget"])


@needs_provider
def test_onnx_from_a_model_on_the_gpu(tmp_path):
    assert_same(exported(on_gpu("llama", backend="eager"), tmp_path), transformed("llama"))


@needs_provider
def test_threads_may_share_an_export_unless_it_captures(tmp_path):
    assert_threads_may_share(exported(transformed("llama"), tmp_path))
    with pytest.raises(ValueError, match="only the thread"):
        assert_threads_may_share(exported(transformed("llama"), tmp_path, enable_cuda_graph=1))


@pytest.mark.parametrize("back_end", ["torch", pytest.param("onnx", marks=needs_provider)])
def test_recall_pins_and_restarts(back_end, tmp_path):
    on_cpu = transformed("llama", 60, policy="window", recall=True)
    lm = (
        on_gpu("llama", 60, policy="window", recall=True)
        if back_end == "torch"
        else exported(on_cpu, tmp_path)
    )
    options = {"max_new_tokens": 30, "do_sample": False, "pin": 5}
    tokens = random_ids(2, 240)
    cache = lm.new_cache(2)
    for _ in range(2):  # the second time, it goes back
        output = lm.generate(tokens.cuda(), cache=cache, **options)
        assert torch.equal(output.cpu(), on_cpu.generate(tokens, **options)) and all(cache.recalled)
