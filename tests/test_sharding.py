"""Two gloo ranks on loopback."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM

import sh_compile
from sh_compile import Plan, passes
from sh_compile.cli import main

from . import models, zoo
from .promises import assert_close, random_ids

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
TIMEOUT = 60


def rank_main(rank, check, folder):
    os.environ |= LOOPBACK
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=TIMEOUT), world_size=2, rank=rank)
    with torch.no_grad():
        check(init_device_mesh("cpu", (2,)), folder)
    dist.destroy_process_group()


def on_two_ranks(check, folder):
    return mp.spawn(rank_main, (check, folder), nprocs=2)


def both(model, mesh, budget=24, **settings):
    settings = {"backend": "eager", **settings}
    return [sh_compile.transform(model, budget, mesh=m, **settings) for m in (mesh, None)]


def assert_same_logits(sharded, single):
    tokens, mask = random_ids(2, 100), torch.arange(100) >= torch.tensor([[0], [37]])
    assert_close(sharded(tokens, mask).logits, single(tokens, mask).logits, 1e-5)


def layer_bytes(lm):
    """Of the weights, less the embeddings and the head."""
    weights = {w.data_ptr(): w for w in lm.graph_module.state_dict().values()}.values()
    return sum(w.nbytes for w in weights if w.is_floating_point() and w.shape[:1] != (256,))


def check_from_checkpoints(mesh, folder):
    for name in ("llama", "qwen3", "gpt2", "gemma2"):
        config = AutoConfig.from_pretrained(folder / name)
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(config, dtype=torch.float64)
        sharded = sh_compile.transform(empty, 24, backend="eager", mesh=mesh)
        model = models.pretrained(folder / name).double()
        single = sh_compile.transform(model, 24, backend="eager")
        assert_same_logits(sharded, single)
        assert 2 * sharded.new_cache().nbytes == single.new_cache().nbytes
        assert layer_bytes(sharded) <= 0.55 * layer_bytes(single)
        assert len(passes.find(sharded.graph_module, passes.ALL_REDUCE)) == 2 * 2
        assert all(weight.is_meta for weight in empty.parameters())


def test_ranks_read_their_halves_and_give_one_processs_logits(tmp_path):
    for name in ("llama", "qwen3", "gpt2", "gemma2"):
        zoo.build(name, **{"n_inner": 192} if name == "gpt2" else {}).save_pretrained(
            tmp_path / name
        )
    on_two_ranks(check_from_checkpoints, tmp_path)


def check_in_memory(mesh, folder):
    plan = Plan([[20, 31], [33, 24]], 4)  # each rank is due at other steps than its neighbour
    sharded, single = both(models.original("rotary", torch.float64), mesh, plan, kv_bits=8)
    assert_same_logits(sharded, single)

    torch.manual_seed(dist.get_rank())
    sampled = sharded.generate(random_ids(2, 30), max_new_tokens=20, do_sample=True)
    torch.manual_seed(0)
    assert torch.equal(
        sampled, single.generate(random_ids(2, 30), max_new_tokens=20, do_sample=True)
    )
    with pytest.raises(ValueError, match="different prompts"):
        sharded.generate(random_ids(1, 5, seed=dist.get_rank()), max_new_tokens=2)
    with pytest.raises(ValueError, match="cannot be exported"):
        sh_compile.export_onnx(sharded, folder / "export")

    sharded, single = both(models.original("gpt_bigcode", torch.float64), mesh)
    assert_same_logits(sharded, single)
    assert sharded.new_cache().nbytes == single.new_cache().nbytes
    assert "0 of 2 attention sites" in str(sharded.report) and "replicated" in str(sharded.report)


def test_plans_sampling_and_what_stays_replicated(tmp_path):
    on_two_ranks(check_in_memory, tmp_path)


def check_death(mesh, folder):
    lm = sh_compile.transform(models.original("nano"), 24, backend="eager", mesh=mesh)
    cache = lm(random_ids(1, 30)).cache
    if dist.get_rank() == 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        lm(random_ids(1, 30), cache=cache)
    (folder / "waited").write_text(str(time.monotonic() - start))


def test_when_one_rank_dies_the_other_raises(tmp_path):
    on_two_ranks(check_death, tmp_path)
    assert float((tmp_path / "waited").read_text()) < TIMEOUT


def test_a_model_without_weights_needs_a_mesh():
    with pytest.raises(sh_compile.UnsupportedModelError, match="meta device"):
        sh_compile.transform(zoo.build("llama").to("meta"))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torchrun_prints_the_text_of_one_process_once(backend, capsys):
    prompt = "The ferry crossed the river six times a day, and it had done so for years. " * 4
    arguments = ["generate", models.GPT2, "--budget", "32", "--max-new-tokens", "20"]
    assert main([*arguments, "--prompt", prompt, "--backend", "eager"]) == 0
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "sh_compile"]
    more = ["--tensor-parallel", "--prompt-file", "-", "--backend", backend]
    result = subprocess.run(
        [sys.executable, *launcher, *arguments, *more],
        input=prompt, capture_output=True, text=True, env=os.environ | LOOPBACK, timeout=600,
    )  # fmt: skip
    assert (result.returncode, result.stdout) == (0, capsys.readouterr().out), result.stderr
