"""Two gloo ranks on loopback."""

import functools
import os
import re
import subprocess
import sys
import time
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM

import sh_compile
from sh_compile import Plan
from sh_compile.cli import main
from sh_compile.cli.tensor_parallel import AllRanks
from sh_compile.integrations import factory
from sh_compile.passes.ir.graphs import find
from sh_compile.passes.shard.shard_blocks import ALL_REDUCE
from .. import copier, models, zoo
from ..drafting import always_drafting
from ..garbage import collect_seldom, with_room_for_frames
from ..promises import assert_close, assert_recalls, random_ids

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
NAMES = ["llama", pytest.param("mixtral qwen3 gpt2 gemma2", marks=pytest.mark.slow)]


def both(model, mesh, budget=24, **settings):
    settings = {"backend": "eager", **settings}
    return [sh_compile.transform(model, budget, mesh=m, **settings) for m in (mesh, None)]


def assert_same_logits(sharded, single):
    tokens = random_ids(2, 100)
    mask = torch.arange(100) >= torch.tensor([[0], [37]])
    assert_close(sharded(tokens, mask).logits, single(tokens, mask).logits, 1e-5)


def layer_bytes(lm):
    """Of the weights, less the embeddings and the head."""
    named = lm.graph_module.state_dict()
    ends = {w.data_ptr() for name, w in named.items() if re.search("embed|wte|wpe|lm_head", name)}
    weights = {w.data_ptr(): w for w in named.values()}.values()
    return sum(w.nbytes for w in weights if w.is_floating_point() and w.data_ptr() not in ends)


def check_halves_from_checkpoints(mesh, folder):
    checkpoints = sorted((folder / "checkpoints").iterdir())
    assert checkpoints
    for checkpoint in checkpoints:
        config = AutoConfig.from_pretrained(checkpoint)
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(config, dtype=torch.float64)
        sharded = sh_compile.transform(empty, 24, backend="eager", mesh=mesh)
        model = AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=torch.float64, experts_implementation="eager"
        )
        single = sh_compile.transform(model, 24, backend="eager")
        assert_same_logits(sharded, single)
        assert 2 * sharded.new_cache().nbytes == single.new_cache().nbytes
        assert layer_bytes(sharded) <= 0.55 * layer_bytes(single)
        assert len(find(sharded.graph_module, ALL_REDUCE)) == 2 * 2
        assert all(weight.is_meta for weight in empty.parameters())


def check_plans_sampling_and_replicas(mesh, folder):
    plan = Plan([[20, 31], [33, 24]], 4)  # each rank is due at other steps than its neighbour
    sharded, single = both(models.original("rotary", torch.float64), mesh, plan, kv_bits=8)
    assert_same_logits(sharded, single)

    torch.manual_seed(dist.get_rank())
    sampled = sharded.generate(random_ids(2, 30), max_new_tokens=20, do_sample=True)
    torch.manual_seed(0)
    assert torch.equal(
        sampled, single.generate(random_ids(2, 30), max_new_tokens=20, do_sample=True)
    )
    assert not sharded.engine.step_costs.is_timed
    always_drafting(sharded.engine)
    few_tokens = {"max_new_tokens": 40, "suppress_tokens": list(range(3, 50))}
    drafted = sharded.generate(random_ids(1, 15), prompt_lookup_num_tokens=4, **few_tokens)
    assert torch.equal(drafted, single.generate(random_ids(1, 15), **few_tokens))
    with pytest.raises(ValueError, match="different prompts"):
        sharded.generate(random_ids(1, 5, seed=dist.get_rank()), max_new_tokens=2)
    with pytest.raises(ValueError, match="cannot be exported"):
        sh_compile.export_onnx(sharded, folder / "export")

    sharded, single = both(models.original("gpt_bigcode", torch.float64), mesh)
    assert_same_logits(sharded, single)
    assert sharded.new_cache().nbytes == single.new_cache().nbytes
    assert "0 of 2 attention sites" in str(sharded.report) and "replicated" in str(sharded.report)


def check_quantized_weights(mesh, folder):
    """Each rank's inputs are whole blocks, so it quantizes as one process does."""
    sharded, single = both(zoo.build("llama", intermediate_size=128).double(), mesh, weight_bits=4)
    assert_same_logits(sharded, single)
    packed = (sum(x.numel() for x in lm.graph_module.buffers()) for lm in (sharded, single))
    assert next(packed) < 0.8 * next(packed)


def check_recall(mesh, folder):
    model = models.original("gemma2", torch.float64)
    tokens = random_ids(2, 300)
    plan = Plan([[18, 48], [20, 48]], 4)  # only one rank takes spans
    pair = both(model, mesh, plan, recall=True)
    options = {"max_new_tokens": 20, "pin": 3}
    assert torch.equal(*(lm.generate(tokens, **options) for lm in pair))
    assert_close(*map(assert_recalls, pair), 1e-5)


def check_retrieval_heads(mesh, folder):
    """Only one rank has the head, and both must choose the same spans by it."""
    pair = both(copier.Copier().double(), mesh, 160)
    assert "1 of 1 attention sites" in str(pair[0].report)
    text = copier.words()[:400]
    prompt = torch.cat([text, copier.synonyms(text[100:110])])[None]
    for lm in pair:
        reply = lm.generate(prompt, max_new_tokens=20, do_sample=False)[0, -20:]
        assert torch.equal(reply, text[110:130])


def check_a_tokenizer_on_one_rank(mesh, folder):
    texts = ["?"] if mesh.get_local_rank() == 1 else []
    with mock.patch.object(factory, "token_texts", return_value=texts):
        lm = sh_compile.transform(copier.Copier(), 160, mesh=mesh, backend="eager")
    assert lm.engine.recaller.retriever.punctuation.is_known


def check_indexers(mesh, folder):
    """Each rank rates the slots of its own heads."""
    sharded, single = both(zoo.build("qwen4_text").double(), mesh)
    assert_same_logits(sharded, single)
    assert "1 of 1 attention sites" in str(sharded.report)


def check_that_a_death_is_an_error(mesh, folder):
    lm = sh_compile.transform(models.original("nano"), 24, backend="eager", mesh=mesh)
    cache = lm(random_ids(1, 30)).cache
    if dist.get_rank() == 1:
        (folder / "check_that_a_death_is_an_error-1").write_text("")
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"Connection|Read error"):  # and not the time-out
        lm(random_ids(1, 30), cache=cache)


def check_that_a_user_may_pause(mesh, folder):
    def typed():
        time.sleep(3)
        return "a line"

    impatient = dist.new_group(timeout=timedelta(seconds=2))
    tell = functools.partial(dist.broadcast_object_list, group=impatient)
    with mock.patch.object(dist, "broadcast_object_list", tell):
        assert AllRanks().read_input(typed) == "a line"


CHECKS = [
    check_halves_from_checkpoints,
    check_plans_sampling_and_replicas,
    check_that_a_user_may_pause,
    check_that_a_death_is_an_error,
]


def rank_main(rank, folder, checks):
    collect_seldom()
    os.environ |= LOOPBACK
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for check in checks:
        outcome = folder / f"{check.__name__}-{rank}"
        try:
            with torch.no_grad():
                with_room_for_frames(functools.partial(check, mesh, folder))
        except BaseException:  # pytest's own failures are no Exception
            outcome.write_text(traceback.format_exc())
            return  # the ranks are out of step now
        outcome.write_text("")


def run_on_two_ranks(folder, checks):
    """The ranks are forked from one new process, so torch is imported once for both."""
    mp.set_forkserver_preload([__name__])
    mp.start_processes(rank_main, (folder, checks), nprocs=2, start_method="forkserver")


@pytest.fixture(scope="module", params=NAMES)
def outcomes(request, tmp_path_factory):
    """Starting ranks is slow, so one pair runs all the checks."""
    folder = tmp_path_factory.mktemp("ranks")
    for name in request.param.split():
        zoo.build(name).save_pretrained(folder / "checkpoints" / name, max_shard_size="40KB")
    run_on_two_ranks(folder, CHECKS)
    return folder


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_two_ranks(check, outcomes):
    files = [outcomes / f"{check.__name__}-{rank}" for rank in range(2)]
    failures = [f.read_text() if f.exists() else "an earlier check has failed" for f in files]
    assert not any(failures), "\n".join(failures)


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        check_quantized_weights,
        check_recall,
        check_retrieval_heads,
        check_a_tokenizer_on_one_rank,
        check_indexers,
    ],
)
def test_another_feature_on_two_ranks(check, tmp_path):
    run_on_two_ranks(tmp_path, [check])
    assert [(tmp_path / f"{check.__name__}-{rank}").read_text() for rank in range(2)] == ["", ""]


def test_a_model_without_weights_needs_a_mesh():
    with pytest.raises(sh_compile.UnsupportedModelError, match="meta device"):
        sh_compile.transform(zoo.build("llama").to("meta"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [(None, "eager"), (models.GPT2, "inductor")])
def test_torchrun_prints_the_text_of_one_process_once(name, backend, folder_model, capsys):
    prompt = "The ferry crossed the river six times a day, and it had done so for years. " * 3
    arguments = ["generate", name or str(folder_model), "--budget", "32", "--max-new-tokens", "20"]
    assert main([*arguments, "--prompt", prompt, "--backend", "eager"]) == 0
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "sh_compile"]
    more = ["--tensor-parallel", "--prompt-file", "-", "--backend", backend]
    result = subprocess.run(
        [sys.executable, *launcher, *arguments, *more],
        input=prompt,
        capture_output=True,
        text=True,
        env=os.environ | LOOPBACK,
        timeout=600,
    )
    assert (result.returncode, result.stdout) == (0, capsys.readouterr().out), result.stderr
