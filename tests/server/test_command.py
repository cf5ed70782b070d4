"""``sh-compile serve`` itself: its start, its end, and an export behind it."""

import socket
from unittest import mock

import psutil
import pytest
import torch
from openai.types import Completion

import sh_compile
from sh_compile.cli import main, serve
from .. import fake, models
from .running import serving
from .test_http import CHAT, ENDLESS, GREEDY, LETTERS, STORY, TOKENIZER, post, valid

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions


def test_an_export_is_served_without_torch_until_sigterm(exported, folder_model, tmp_path):
    session = sh_compile.Session(exported)
    memory = f"{4 * session.engine.layout.nbytes - 1}B"
    with serving(exported, tmp_path / "log", "--memory", memory, "--max-body", "20kB") as server:
        assert "Conversations that fit: 2," in server.log.read_text()
        half_sent = server.stalled_client({"prompt": STORY[:200]}, missing=1)
        assert post(server, None, Content_Length="20001")[0] == 413

        reply = server.client.chat.completions.create(messages=CHAT, **GREEDY)
        expected = session.generate(CHAT, 20, logit_bias=LETTERS, pin=len("<system>Hi.\n<user>"))
        assert reply.choices[0].message.content == expected
        check_log_probabilities(server, models.pretrained(folder_model))

        mapped = [part.path for part in psutil.Process(server.process.pid).memory_maps()]
        assert any("onnxruntime" in path for path in mapped)
        assert not any("libtorch" in path for path in mapped)

        stream = server.client.completions.create(stream=True, **ENDLESS | {"max_tokens": 400})
        server.process.terminate()
        assert len("".join(chunk.choices[0].text for chunk in stream)) == 400
        assert server.process.wait(30) == 0
        half_sent.close()
    log = server.log.read_text()
    assert "Traceback" not in log and STORY[:20] not in log


def check_log_probabilities(server, model):
    reply = server.client.completions.create(prompt="The ferry", logprobs=3, **GREEDY)
    (choice,) = valid(Completion, reply).choices
    ids = torch.tensor(TOKENIZER.encode(f"The ferry{choice.text}"))
    original = model(ids[None]).logits[0, 8:-1].log_softmax(1)
    found = choice.logprobs
    assert found.token_logprobs == pytest.approx(original[range(20), ids[9:]].tolist(), abs=1e-4)
    best = [max(top.values()) for top in found.top_logprobs]
    assert best == pytest.approx(original.amax(1).tolist(), abs=1e-4)
    assert (found.tokens, found.text_offset) == ([*choice.text], [*range(20)])


def test_what_is_refused_at_the_start(exported, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = {"--port": (taken.getsockname()[1], "cannot listen"), "--budget": (50, "fixed")}
        refused |= {"--api-key": ("", "empty"), "--memory": ("1kB", "too little")}
        for flag, (value, reason) in refused.items():
            assert main(["serve", str(exported), "--port", "0", flag, str(value)]) == 1
            assert reason in capsys.readouterr().err


@pytest.fixture
def listen(monkeypatch):
    """Stands in for all that would bind a socket or serve on it."""
    for name in ("SH_COMPILE_API_KEY", "SH_COMPILE_API_KEYS"):
        monkeypatch.delenv(name, raising=False)
    listen = mock.Mock(**{"return_value.getsockname.return_value": ("127.0.0.1", 0)})
    monkeypatch.setattr(serve, "_listen", listen)
    monkeypatch.setattr(serve, "open_model", lambda *_: fake.model())
    monkeypatch.setattr("sh_compile.server.serve", mock.Mock())
    return listen


def keys_of(*arguments):
    with mock.patch("sh_compile.server.build_app") as build_app:
        assert main(["serve", "fake", *arguments]) == 0
    return build_app.call_args.args[0].api_keys


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "127.0.0.1.invalid"])
def test_an_address_other_than_loopback_needs_a_key_or_the_flag(listen, host, capsys):
    assert main(["serve", "fake", "--host", host]) == 1
    assert "--no-api-key" in capsys.readouterr().err and not listen.called
    assert keys_of("--host", host, "--no-api-key") == ()
    assert keys_of("--host", host, "--api-key", "a") == ("a",)


def test_where_keys_come_from(listen, monkeypatch):
    for host in ("127.0.0.1", "::1", "localhost"):
        assert keys_of("--host", host) == ()
    monkeypatch.setenv("SH_COMPILE_API_KEY", "a b")
    monkeypatch.setenv("SH_COMPILE_API_KEYS", "c\nd")
    assert keys_of() == ("a b", "c", "d")
    assert keys_of("--api-key", "e", "--api-key", "f") == ("e", "f")
    monkeypatch.setenv("SH_COMPILE_API_KEYS", " ")
    assert main(["serve", "fake"]) == 1
