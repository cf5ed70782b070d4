"""The test models on a CUDA device, and their comparison with the CPU."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import torch

from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from ..models import original
from ..promises import MAX_KL, assert_close, mean_kl, random_ids

# A dense model, a sliding window, a hybrid, and experts.
KINDS = ["llama", "gemma2", "lfm2", "gpt_oss"]
# Past 256 slots, ONNX Runtime sorts with another kernel.
SETTINGS = [
    *({"policy": policy, "budget": 320} for policy in ("merge", "scissorhands", "h2o", "window")),
    {"budget": 24, "kv_bits": 8},
    {"budget": 320, "kv_bits": 4},
]


@functools.cache
def program_on_gpu(name, dtype=torch.float32):
    return analyse(copy.deepcopy(original(name, dtype)).cuda())


def on_gpu(name, budget=24, dtype=torch.float32, **settings):
    """Return what ``transform`` does for a copy of the model on the GPU."""
    settings.setdefault("recall", False)
    options = CompileOptions.checked(budget, **settings)
    return build_model(program_on_gpu(name, dtype), options)


@functools.cache
def shared_on_gpu(name):
    """Return one model for all tests that need only the default settings, to compile it once."""
    return on_gpu(name)


def decoded(lm, prompt=40, seed=0, steps=60):
    """Return the logits of a prompt and of some decode steps, and the positions that are left."""
    tokens = random_ids(2, prompt + steps, seed=seed).to(lm.device)
    cache = lm.new_cache(2)
    logits = [lm(part, cache=cache).logits for part in tokens.split([prompt, *[1] * steps], 1)]
    assert all(x.device == lm.device for x in cache.state.values())
    return torch.cat(logits, 1).cpu(), cache.positions(0).cpu()


def assert_same(lm, on_cpu, budget=24):
    logits, positions = decoded(lm, 16 + budget)
    expected, expected_positions = decoded(on_cpu, 16 + budget)
    assert mean_kl(logits, expected) <= MAX_KL
    if lm.report.kv_bits is None and lm.report.weight_bits is None:
        assert_close(logits[:, :budget], expected[:, :budget])
    if lm.report.policy.startswith("Window"):  # all ties, which rounding cannot flip
        assert torch.equal(positions, expected_positions)


def assert_threads_may_share(lm):
    def logits(seed):
        return decoded(lm, seed=seed)[0]

    alone = list(map(logits, range(8)))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(logits, range(8)))
    assert_close(torch.stack(together), torch.stack(alone))


def assert_recalls_alike(lm, on_cpu):
    options = {"max_new_tokens": 30, "do_sample": False, "pin": 5}
    tokens = random_ids(2, 240)
    expected = on_cpu.generate(tokens, **options)
    cache = lm.new_cache(2)
    for _ in range(2):  # the second time, it goes back
        assert torch.equal(lm.generate(tokens.cuda(), cache=cache, **options).cpu(), expected)
        assert all(cache.recalled)
