"""The torch back end on a CUDA device, against the CPU."""

import copy

import pytest
import torch

import sh_compile
from ..models import original, transformed
from ..promises import MAX_KL, mean_kl, random_ids
from . import standin
from .models import (
    KINDS,
    SETTINGS,
    assert_recalls_alike,
    assert_same,
    assert_threads_may_share,
    decoded,
    on_gpu,
    shared_on_gpu,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("name", KINDS)
def test_torch(name, backend):
    lm = shared_on_gpu(name) if backend == "inductor" else on_gpu(name, backend=backend)
    assert_same(lm, transformed(name))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_torch_with_other_settings(settings):
    assert_same(on_gpu("llama", **settings), transformed("llama", **settings), settings["budget"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    if standin.mode == "triton" and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter cannot run Inductor's kernels in bfloat16")
    logits, _ = decoded(on_gpu("llama", 128, dtype))
    assert mean_kl(logits, original("llama")(random_ids(2, 100)).logits) <= MAX_KL


def test_tf32_is_no_reason_to_refuse(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    model = copy.deepcopy(original("llama")).cuda()
    assert (
        mean_kl(decoded(sh_compile.transform(model, 24))[0], decoded(transformed("llama"))[0])
        <= MAX_KL
    )


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
def test_generate(options):
    tokens = random_ids(2, 40)
    options = options | {"max_new_tokens": 30, "do_sample": False}
    expected = transformed("llama").generate(tokens, **options)
    assert torch.equal(shared_on_gpu("llama").generate(tokens.cuda(), **options).cpu(), expected)


def test_a_saved_cache_moves_between_devices(tmp_path):
    lm = on_gpu("llama", backend="eager")
    on_cpu = transformed("llama")
    tokens = random_ids(2, 50)
    lm(tokens[:, :40].cuda()).cache.save(tmp_path / "cache")
    logits = on_cpu(tokens[:, 40:], cache=on_cpu.load_cache(tmp_path / "cache")).logits
    assert mean_kl(logits, on_cpu(tokens).logits[:, 40:]) <= MAX_KL


def test_threads_may_share_cuda_graphs():
    assert_threads_may_share(shared_on_gpu("llama"))


def test_recall_pins_and_restarts():
    settings = {"budget": 60, "policy": "window", "recall": True}
    assert_recalls_alike(on_gpu("llama", **settings), transformed("llama", **settings))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_quantized_weights(name):
    assert_same(on_gpu(name, weight_bits=4), transformed(name, weight_bits=4))


def test_a_decode_step_with_gradients_enabled():
    lm = on_gpu("llama", backend="eager")
    with torch.enable_grad():
        logits = lm(random_ids(2, 1).cuda()).logits
    assert mean_kl(logits.detach().cpu(), original("llama")(random_ids(2, 1)).logits) <= MAX_KL


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_folder_that_was_saved_on_the_cpu(name, tmp_path):
    on_cpu = transformed(name)
    on_cpu.save_pretrained(tmp_path)
    lm = sh_compile.load(tmp_path, "cuda", backend="inductor")
    assert_same(lm, on_cpu)
    assert None not in lm.engine.runner.cuda_graphs.captured.values()


def test_steps_that_take_embeddings_are_captured():
    lm, on_cpu = shared_on_gpu("llama"), transformed("llama")
    embeddings = original("llama").get_input_embeddings()(random_ids(2, 12))
    expected = on_cpu(inputs_embeds=embeddings).logits
    cache = lm.new_cache(2)
    steps = [lm(inputs_embeds=x, cache=cache).logits for x in embeddings.cuda().split(1, 1)]
    assert mean_kl(torch.cat(steps, 1).cpu(), expected) <= MAX_KL
    captured = lm.engine.runner.embeddings_runner().cuda_graphs.captured
    assert len(captured) == 1 and None not in captured.values()
