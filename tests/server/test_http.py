"""The server through OpenAI's own client, whose types are made from the published specification."""

import http.client
import json
from pathlib import Path

import openai
import psutil
import pytest
import torch
from openai.types import Completion, CompletionCreateParams
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params

import sh_compile
from sh_compile.cli import main
from sh_compile.server import protocol
from .. import models
from .running import KEY, serving, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

STORY = (Path(__file__).parents[2] / "examples" / "story.txt").read_text(encoding="utf-8")
TOKENIZER = models.byte_tokenizer()
LETTERS = dict.fromkeys(TOKENIZER.encode("abcdefgh"), 100)
GREEDY = {"model": "tiny", "temperature": 0, "logit_bias": LETTERS, "max_tokens": 20}
ENDLESS = GREEDY | {"prompt": "a", "max_tokens": 10**6}
CHAT = [{"role": "system", "content": "Hi."}, {"role": "user", "content": STORY[:200]}]


@pytest.fixture(scope="module")
def server(exported, tmp_path_factory):
    limits = "--max-batch", 3, "--max-queue", 1, "--max-body", "20kB", "--max-new-tokens", 10**6
    with serving(exported, tmp_path_factory.mktemp("log") / "log", *limits) as server:
        yield server
        assert server.metric("rows_running") == 0
    assert "Traceback" not in (log := server.log.read_text()) and STORY[:20] not in log


@pytest.fixture(scope="module")
def expected(exported):
    session = sh_compile.Session(exported)
    return lambda prompt, **more: session.generate(prompt, 20, logit_bias=LETTERS, **more)


def valid(kind, response):
    """The client itself builds its objects without checking them."""
    return kind.model_validate(response.to_dict(), strict=True)


def post(server, body, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    given = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    given |= {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("POST", path, json.dumps(body) if isinstance(body, dict) else body, given)
    response = connection.getresponse()
    error = json.load(response)["error"]
    connection.close()
    assert set(error) == {"message", "type", "param", "code"}
    return response.status, error["message"]


def test_a_chat_is_the_sessions_with_its_system_message_pinned(server, expected):
    create = server.client.chat.completions.create
    options = {"logprobs": True, "top_logprobs": 2}
    whole = valid(ChatCompletion, create(messages=CHAT, **GREEDY, **options))
    (choice,) = whole.choices
    read = len(f"<system>Hi.\n<user>{STORY[:200]}\n<assistant>".encode())
    assert choice.message.content == expected(CHAT, pin=len("<system>Hi.\n<user>"))
    assert (choice.finish_reason, whole.usage.total_tokens) == ("length", read + 20)

    options |= {"stream": True, "stream_options": {"include_usage": True}}
    stream = create(messages=CHAT, **GREEDY, **options)
    *chunks, last = (valid(ChatCompletionChunk, chunk) for chunk in stream)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.delta.content for piece in pieces) == choice.message.content
    assert [piece.logprobs.content[0] for piece in pieces] == choice.logprobs.content
    assert [piece.finish_reason for piece in pieces] == [None] * 19 + ["length"]
    assert (pieces[0].delta.role, last.choices, last.usage) == ("assistant", [], whole.usage)


def test_every_form_of_prompt_and_several_samples_of_each(server, expected):
    texts = [STORY[:150], "b"]
    options = GREEDY | {"temperature": 1.5, "top_p": 0.9, "seed": 7}
    wanted = [expected(t, temperature=1.5, top_p=0.9, seed=s) for t in texts for s in (7, 8)]
    for prompt in (texts, list(map(TOKENIZER.encode, texts)), texts[0], TOKENIZER.encode(texts[0])):
        reply = valid(Completion, server.client.completions.create(prompt=prompt, n=2, **options))
        assert [c.text for c in reply.choices] == wanted[: 4 if len(prompt) == 2 else 2]
        assert [c.index for c in reply.choices] == [*range(len(reply.choices))]
    assert len(set(wanted)) == 4


def test_log_probabilities_are_the_originals(server, folder_model):
    reply = server.client.completions.create(prompt="The ferry", logprobs=3, **GREEDY)
    (choice,) = valid(Completion, reply).choices
    ids = torch.tensor(TOKENIZER.encode(f"The ferry{choice.text}"))
    original = models.pretrained(folder_model)(ids[None]).logits[0, 8:-1].log_softmax(1)
    found = choice.logprobs
    assert found.token_logprobs == pytest.approx(original[range(20), ids[9:]].tolist(), abs=1e-4)
    best = [max(top.values()) for top in found.top_logprobs]
    assert best == pytest.approx(original.amax(1).tolist(), abs=1e-4)
    assert (found.tokens, found.text_offset) == ([*choice.text], [*range(20)])


def test_where_a_reply_ends(server, expected):
    def ending(**options):
        reply = server.client.completions.create(prompt="c", **GREEDY | options)
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens

    text = expected("c")
    assert ending(stop=[text[5:7]])[:2] == (text.partition(text[5:7])[0], "stop")
    assert ending(logit_bias={0: 100}) == ("", "stop", 1)
    assert ending(logit_bias={0: 100}, extra_body={"ignore_eos": True}) == ("", "length", 20)
    assert ending(extra_body={"max_completion_tokens": 3}) == (text[:3], "length", 3)
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 2}
    assert ending(**penalties)[0] == expected("c", **penalties) != text


def test_a_later_turn_reads_only_what_is_new(server):
    messages = [{"role": "user", "content": [{"type": "text", "text": STORY[500:700]}]}]
    first = server.client.chat.completions.create(messages=messages, **GREEDY)
    messages += [first.choices[0].message, {"role": "user", "content": "Why?"}]
    usage = server.client.chat.completions.create(messages=messages, **GREEDY).usage
    assert usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "function"}]}, "tools is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"typical_p": 0.5}, "typical_p is not supported"),
        ({"temperature": -1}, "temperature: "),
        ({"temperature": float("nan")}, "temperature: "),
        ({"stop": [""]}, "stop[0]: "),
        ({"logit_bias": {"257": 1}}, "logit_bias: "),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role: "),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content[0].type"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_honoured_is_named(server, fields, named):
    status, message = post(server, {"messages": CHAT} | fields)
    assert status == 400 and named in message, message


def test_every_field_of_the_specification_has_been_considered():
    unsupported = {"audio", "moderation", "reasoning_effort", "verbosity", "web_search_options"}
    kinds = {
        protocol.ChatRequest: completion_create_params.CompletionCreateParamsStreaming,
        protocol.CompletionRequest: CompletionCreateParams.__args__[1],
    }
    for ours, theirs in kinds.items():
        known = {*ours.model_fields, *ours.ignored, *ours.neutral, *unsupported}
        assert {"seed", "stream"} < set(theirs.__annotations__) <= known


def test_other_refusals(server):
    assert post(server, {}, Authorization="Bearer wrong")[0] == 401
    assert post(server, None, Content_Length="20001")[0] == 413  # though no body ever comes
    assert post(server, iter([b" " * 20_002]))[0] == 413
    assert post(server, "{")[0] == post(server, b"\xff")[0] == post(server, "[]")[0] == 400
    assert post(server, {}, "/v1/embeddings")[0] == 404
    for prompt in ("", [], [257], [-1], [10**30], [[]], ["a"] * 129):
        assert post(server, {"prompt": prompt}, "/v1/completions")[0] == 400
    with pytest.raises(openai.NotFoundError, match="has 'tiny'"):
        server.client.completions.create(model="other", prompt="a")
    assert [model.id for model in server.client.models.list()] == ["tiny"]


def test_a_full_queue_refuses_and_clients_that_leave_free_their_rows(server):
    streams = [server.client.completions.create(stream=True, **ENDLESS) for _ in range(4)]
    until(lambda: (server.metric("rows_running"), server.metric("prompts_waiting")) == (3, 1))
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(**ENDLESS)
    for stream in streams:
        stream.close()
    until(lambda: server.metric("requests_open") == 0)
    with pytest.raises(openai.APITimeoutError):
        server.client.completions.create(timeout=0.5, **ENDLESS)
    until(lambda: not any(map(server.metric, ["rows_running", "prompts_waiting", "requests_open"])))


def test_an_export_is_served_without_torch(server):
    mapped = [part.path for part in psutil.Process(server.process.pid).memory_maps()]
    assert any("onnxruntime" in path for path in mapped)
    assert not any("libtorch" in path for path in mapped)


def test_sigterm_lets_a_request_finish(exported, tmp_path):
    each = sh_compile.Session(exported).engine.layout.nbytes
    with serving(exported, tmp_path / "log", "--memory", f"{4 * each - 1}B") as server:
        assert "Conversations that fit: 2," in server.log.read_text()
        stream = server.client.completions.create(stream=True, **ENDLESS | {"max_tokens": 400})
        server.process.terminate()
        assert len("".join(chunk.choices[0].text for chunk in stream)) == 400
        assert server.process.wait(60) == 0


def test_what_is_refused_at_the_start(server, exported, capsys):
    refused = {"--port": (server.port, "cannot listen"), "--memory": ("1kB", "too little")}
    refused |= {"--api-key": ("", "empty"), "--budget": (50, "fixed")}
    for flag, (value, reason) in refused.items():
        assert main(["serve", str(exported), "--port", "0", flag, str(value)]) == 1
        assert reason in capsys.readouterr().err
