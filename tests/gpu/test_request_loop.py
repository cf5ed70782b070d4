"""``generate``, a ``Session`` and the server on a CUDA device: their replies, and their waits."""

import pytest
import torch

import sh_compile
from .. import copier
from ..generation.serving import Served, text
from ..models import pretrained, transformed
from ..promises import random_ids
from . import standin
from .models import KINDS, on_gpu, shared_on_gpu

pytestmark = pytest.mark.gpu
PROMPT = "The ferry crossed the river six times a day. " * 3


def waits_for_more_tokens(generate, counted, tokens=20):
    """Return the waits that so many more tokens cost, apart from those of the prompt."""
    generate(4)
    with counted() as few:
        generate(4)
    with counted() as many:
        generate(4 + tokens)
    waits = many.waits
    for wait in few.waits:
        waits.remove(next(own for own in waits if own.line == wait.line))
    return waits


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in KINDS), ("llama", {"do_sample": True, "top_p": 0.9})],
    ids=str,
)
def test_a_token_of_generate_waits_once(name, options, counted):
    prompt = random_ids(2, 30).cuda()

    def generate(tokens):
        settings = {"do_sample": False, "eos_token_id": 10**6, "pad_token_id": 0} | options
        output = shared_on_gpu(name).generate(prompt, max_new_tokens=tokens, **settings)
        assert output.shape[1] == 30 + tokens

    assert len(waits_for_more_tokens(generate, counted)) <= 20


def test_so_does_a_token_with_recall(counted):
    lm = on_gpu("llama", 60, recall=True)
    prompt = random_ids(2, 80).cuda()

    def generate(tokens):
        lm.generate(prompt, max_new_tokens=tokens, do_sample=False, eos_token_id=10**6)

    assert len(waits_for_more_tokens(generate, counted, 40)) <= 40


def test_so_does_a_token_that_searches_by_attention(counted):
    lm = sh_compile.transform(copier.Copier().cuda(), 160)
    text = copier.words()[:400]
    prompt = torch.cat([text, copier.synonyms(text[100:110])])[None].cuda()

    def generate(tokens):
        output = lm.generate(prompt, max_new_tokens=tokens, do_sample=False, eos_token_id=10**6)
        assert torch.equal(output[0, -tokens:].cpu(), text[110:][:tokens])

    assert len(waits_for_more_tokens(generate, counted)) <= 20


def test_beam_search_does_not_wait_for_each_state_tensor(counted):
    prompt = random_ids(1, 30).cuda()

    def generate(tokens):
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        shared_on_gpu("llama").generate(prompt, num_beams=3, **lengths)

    waits = waits_for_more_tokens(generate, counted)
    ours = [wait for wait in waits if not wait.line.startswith("generation/")]  # transformers'
    assert len(ours) <= 2 * 20  # for the beams' order, and for their tokens


def test_generate_under_a_default_device():
    tokens = random_ids(2, 40)
    options = {"max_new_tokens": 10, "do_sample": False}
    with torch.device("cuda"):
        output = shared_on_gpu("llama").generate(tokens.cuda(), **options)
    assert torch.equal(output.cpu(), transformed("llama").generate(tokens, **options))


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.8, "top_p": 0.9}], ids=str)
def test_a_token_of_the_scheduler_waits_once(settings, counted):
    served = Served(shared_on_gpu("llama").engine, 2, isolate_failures=False)
    served.ask(0, text(30), 100, n=2, **settings)
    for _ in range(8):
        served.step()
    with counted() as seen:
        for _ in range(10):
            served.step()
    assert len(seen.replays) == 10 and len(seen.waits) <= 10


@pytest.mark.parametrize("name", KINDS)
def test_a_servers_batch_captures_nothing_new_once_warm(name, counted):
    def serve(served, requests):
        for number in requests:
            served.ask(number, text(26 + number % 5, number), 3 + number * 5 % 11)
        served.finish()

    served = Served(shared_on_gpu(name).engine, 3, isolate_failures=False)
    serve(served, range(20))
    with counted() as seen:
        serve(served, range(20, 112))
    assert not seen.captures and len(seen.replays) >= 200

    on_cpu = Served(transformed(name).engine, 3, isolate_failures=False)
    serve(on_cpu, range(12))
    assert on_cpu.ids == {key: served.ids[key] for key in on_cpu.ids}


@pytest.mark.parametrize("kind", ["model", "export"])
def test_a_session(kind, folder_model, tmp_path):
    folder, options = folder_model, {"budget": 90}
    if kind == "export":
        onnxruntime = pytest.importorskip("onnxruntime")
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            pytest.skip("needs the onnx-gpu extra")
        sh_compile.export_onnx(sh_compile.transform(pretrained(folder), 90), tmp_path)
        folder, options = tmp_path, {}
    session = sh_compile.Session(folder, device="cuda", **options)
    assert session.engine.device.name == "cuda:0"
    on_cpu = sh_compile.Session(folder_model, budget=90, backend="eager")
    prompts = [PROMPT, PROMPT[:20]]
    ours, expected = (each.generate(prompts, 12) for each in (session, on_cpu))
    assert [reply.ids for reply in ours] == [reply.ids for reply in expected]


def test_the_server(folder_model, tmp_path):
    pytest.importorskip("openai")
    from ..server.running import serving

    launcher = ("-m", "tests.gpu.standin") if standin.mode else ()
    arguments = ["--device", "cuda", "--budget", 90, "--max-batch", 2]
    with serving(folder_model, tmp_path / "log", *arguments, launcher=launcher) as server:
        create = server.client.completions.create
        reply = create(model="tiny", prompt=PROMPT, max_tokens=12, temperature=0)
    on_cpu = sh_compile.Session(folder_model, budget=90, backend="eager")
    assert reply.choices[0].text == on_cpu.generate(PROMPT, 12)
    assert "could not be captured" not in server.log.read_text()
