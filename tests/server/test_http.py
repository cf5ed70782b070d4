"""The server through OpenAI's own client, whose types are made from the published specification."""

import json
import pickle

import numpy as np
import openai
import pytest
from openai.types import Completion, CompletionCreateParams
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params

from sh_compile.server import connections, protocol
from .. import fake
from ..generation import scripted
from ..generation.parsing import calling
from ..generation.vocabularies import STORY
from .running import KEY, in_process, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

TOKENIZER = fake.model().tokenizer
LETTERS = dict.fromkeys(TOKENIZER.encode("abcdefgh"), 100)
GREEDY = {"model": "tiny", "temperature": 0, "logit_bias": LETTERS, "max_tokens": 20}
ENDLESS = GREEDY | {"prompt": "a", "max_tokens": 10**6}
CHAT = [{"role": "system", "content": "Hi."}, {"role": "user", "content": STORY[:200]}]


@pytest.fixture(scope="module")
def server():
    with in_process(fake.model(recall=True)) as server:
        yield server
        assert server.metric("rows_running") == 0


@pytest.fixture(scope="module")
def expected():
    session = scripted.session(fake.model(recall=True))
    return lambda prompt, **more: session.generate(prompt, 20, logit_bias=LETTERS, **more)


def valid(kind, response):
    """The client itself builds its objects without checking them."""
    return kind.model_validate(response.to_dict(), strict=True)


def post(server, body, path="/v1/chat/completions", **headers):
    status, text = server.request("POST", path, body, **headers)
    error = json.loads(text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return status, error["message"]


def test_a_chat_is_the_sessions_with_its_system_message_pinned(server, expected):
    create = server.client.chat.completions.create
    options = {"logprobs": True, "top_logprobs": 2}
    whole = valid(ChatCompletion, create(messages=CHAT, **GREEDY, **options))
    (choice,) = whole.choices
    prompt_tokens = len(f"<system>Hi.\n<user>{STORY[:200]}\n<assistant>".encode())
    assert choice.message.content == expected(CHAT, pin=len("<system>Hi.\n<user>"))
    assert (choice.finish_reason, whole.usage.total_tokens) == ("length", prompt_tokens + 20)

    options |= {"stream": True, "stream_options": {"include_usage": True}}
    stream = create(messages=CHAT, **GREEDY, **options)
    *chunks, last = (valid(ChatCompletionChunk, chunk) for chunk in stream)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.delta.content for piece in pieces) == choice.message.content
    assert [piece.logprobs.content[0] for piece in pieces] == choice.logprobs.content
    assert [piece.finish_reason for piece in pieces] == [None] * 19 + ["length"]
    assert (pieces[0].delta.role, last.choices) == ("assistant", [])
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_every_form_of_prompt_and_several_samples_of_each(server, expected):
    texts = [STORY[:150], "b"]
    options = GREEDY | {"temperature": 1.5, "top_p": 0.9, "seed": 7}
    wanted = [expected(t, temperature=1.5, top_p=0.9, seed=s) for t in texts for s in (7, 8)]
    for prompt in (texts, list(map(TOKENIZER.encode, texts)), texts[0], TOKENIZER.encode(texts[0])):
        reply = valid(Completion, server.client.completions.create(prompt=prompt, n=2, **options))
        assert [c.text for c in reply.choices] == wanted[: 4 if len(prompt) == 2 else 2]
        assert [c.index for c in reply.choices] == [*range(len(reply.choices))]
    assert len(set(wanted)) == 4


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


def test_a_later_turn_prefills_what_follows_the_first_ones_recall_point(server, expected):
    messages = [{"role": "user", "content": [{"type": "text", "text": STORY[500:700]}]}]
    first = server.client.chat.completions.create(messages=messages, **GREEDY)
    messages += [first.choices[0].message.to_dict(), {"role": "user", "content": "Why?"}]
    second = server.client.chat.completions.create(messages=messages, **GREEDY)
    prompt = np.array(TOKENIZER.encode_chat(messages[:1]))
    recall_point = fake.engine(recall=True).recall_point(prompt, 0)
    assert second.usage.prompt_tokens_details.cached_tokens == recall_point >= 90

    cold = expected(messages)
    assert second.choices[0].message.content == cold and cold.evicted and cold.recalled
    spans = list(map(list, cold.recalled))
    assert second.choices[0].cache == {"evicted_tokens": cold.evicted, "recalled_spans": spans}


def test_echo_gives_the_prompt_and_its_scores_before_the_same_reply(server, expected):
    prompt = STORY[:150]
    options = GREEDY | {"prompt": prompt, "echo": True, "logprobs": 2}
    (whole,) = server.client.completions.create(**options).choices
    assert whole.text == prompt + expected(prompt) == "".join(whole.logprobs.tokens)
    assert whole.logprobs.text_offset == [*range(170)]
    scores = scripted.session(fake.model(recall=True)).score(prompt).values[:, 0].tolist()
    assert whole.logprobs.token_logprobs[:150] == [None, *scores]
    first_logits = fake.logits_after(TOKENIZER.encode(prompt[0])).astype(float)
    second = first_logits[TOKENIZER.encode(prompt[1])[0]] - np.log(np.exp(first_logits).sum())
    assert scores[0] == pytest.approx(second)

    chunks = [x.choices[0] for x in server.client.completions.create(stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [x for c in chunks for x in c.logprobs.top_logprobs] == whole.logprobs.top_logprobs
    alone = server.client.completions.create(**options | {"max_tokens": 0})
    assert (alone.choices[0].text, alone.usage.completion_tokens) == (prompt, 0)
    assert alone.choices[0].logprobs.token_logprobs == [None, *scores]


def test_an_echo_spells_special_tokens_as_the_prompt_does(server):
    for prompt in ("a<end>b", TOKENIZER.encode("a<end>b")):
        options = GREEDY | {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0}
        (choice,) = server.client.completions.create(**options).choices
        assert (choice.text[:-1], choice.logprobs.text_offset) == ("a<end>b", [0, 1, 6, 7])


def test_a_reply_that_cannot_go_on_within_its_schema_gets_a_400():
    with in_process(fake.model({"min_new_tokens": 99})) as server:
        schema = {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}}
        status, message = post(server, {"messages": CHAT, "response_format": schema})
        assert status == 400 and "schema" in message


def test_a_schema_keeps_its_long_list_of_numbers(server):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [*range(100, 130)]}}}
    options = {"model": "tiny", "extra_body": {"response_format": schema}}
    chat = server.client.chat.completions.create(messages=CHAT, **options).choices[0]
    completion = server.client.completions.create(prompt="a", **options).choices[0]
    assert {int(chat.message.content), int(completion.text)} <= {*range(100, 130)}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0] must be"),
        ({"tools": [{"function": {"name": "f"}}]}, "leaves the tools' definitions out"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"messages": [*CHAT, calling(("f", {}))]}, "leaves a tool call out (message 2)"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "end-of-sequence"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"echo": True}, "echo is not supported"),
        ({"typical_p": 0.5}, "typical_p is not supported"),
        ({"temperature": -1}, "temperature: "),
        ({"temperature": float("nan")}, "temperature: "),
        ({"stop": [""]}, "stop[0]: "),
        ({"logit_bias": {"257": 1}}, "logit_bias: "),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role: "),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid JSON in UTF-8"),
        ({"messages": [{"role": "user"}]}, "a user message needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content[0].type"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_honoured_is_named(server, fields, named):
    status, message = post(server, {"messages": CHAT} | fields)
    assert status == 400 and named in message, message


def test_every_field_of_the_specification_has_been_considered():
    unsupported = {"audio", "moderation", "verbosity", "web_search_options"}
    kinds = {
        protocol.ChatRequest: completion_create_params.CompletionCreateParamsStreaming,
        protocol.CompletionRequest: CompletionCreateParams.__args__[1],
    }
    for ours, theirs in kinds.items():
        known = {*ours.model_fields, *ours.ignored_fields, *ours.neutral_values, *unsupported}
        assert {"seed", "stream"} < set(theirs.__annotations__) <= known


def test_other_refusals(server):
    assert post(server, {}, Authorization="Bearer wrong")[0] == 401
    assert post(server, None, Content_Length="20001")[0] == 413  # though no body ever comes
    assert post(server, iter([b" " * 20_002]))[0] == 413
    assert post(server, "{")[0] == post(server, b"\xff")[0] == post(server, "[]")[0] == 400
    assert post(server, {"messages": CHAT}, Content_Type="text/plain")[0] == 400
    assert post(server, {}, "/v1/embeddings")[0] == 404
    for prompt in (
        "",
        [],
        [257],
        [-1],
        [10**30],
        [[]],
        [1] * 99 + [257],
        [1] * 99 + [None],
        ["a"] * 129,
    ):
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


def test_the_schema_describes_the_bodies(server):
    schema = json.loads(server.request("GET", "/openapi.json")[1])
    body = schema["paths"]["/v1/completions"]["post"]["requestBody"]["content"]["application/json"]
    name = body["schema"]["$ref"].rpartition("/")[2]
    assert schema["components"]["schemas"][name]["required"] == ["prompt"]


def test_fields_that_clients_add_to_messages_are_taken(server):
    part = {"type": "text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit"}}
    messages = [
        {"role": "user", "content": [part], "name": "ada"},
        {"role": "assistant", "content": None, "tool_calls": None},
        {"role": "user", "content": "<end>"},
    ]
    usage = server.client.chat.completions.create(messages=messages, **GREEDY).usage
    assert usage.prompt_tokens == len("<user>a\n<assistant>\n<user><end>\n<assistant>")


def test_the_models_stop_strings_hold_beside_a_clients(monkeypatch):
    tokenizer = scripted.tokenizer("sentencepiece")
    reply = tokenizer.encode("one two three")
    with in_process(scripted.model(monkeypatch, tokenizer, reply, stop_strings="three")) as server:
        for stop, text in ((None, " one two "), ("four", " one two "), (" two", " one")):
            completion = server.client.completions.create(model="tiny", prompt="So", stop=stop)
            assert completion.choices[0].text == text


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_log_probabilities_of_the_parts_of_a_character(monkeypatch, kind):
    tokenizer = scripted.tokenizer(kind)
    reply = tokenizer.encode("a🐕a🐕")[1:]
    options = {"model": "tiny", "max_tokens": len(reply)}
    with in_process(scripted.model(monkeypatch, tokenizer, reply)) as server:
        create = server.client.completions.create
        (choice,) = create(prompt="So", logprobs=20, **options).choices
        (stopped,) = create(prompt="So", logprobs=0, stop="🐕a", **options).choices
        chat = server.client.chat.completions.create(messages=CHAT[1:], logprobs=True, **options)
    found = choice.logprobs
    assert (choice.text, found.text_offset) == ("🐕a🐕", [0, 0, 0, 0, 1, 2, 2, 2, 2])
    assert found.tokens[:2] == [r"bytes:\xf0", r"bytes:\x9f"]
    assert all(len(top) in (20, 21) for top in found.top_logprobs)
    assert (stopped.text, stopped.logprobs.text_offset) == ("", [0] * 5)
    utf8 = bytes(byte for entry in chat.choices[0].logprobs.content for byte in entry.bytes)
    assert utf8.decode() == "🐕a🐕"


def test_api_keys_share_no_cache_and_no_metric():
    def cached_tokens(key, prompt):
        client = server.client.with_options(api_key=key)
        usage = client.completions.create(prompt=prompt, **GREEDY | {"max_tokens": 1}).usage
        return usage.prompt_tokens_details.cached_tokens

    def metrics(key):
        return [sample for sample in server.metrics(key) if not sample.name.endswith("created")]

    with in_process(fake.model(), api_keys=(KEY, "another-secret")) as server:
        before = metrics("another-secret")
        assert cached_tokens(KEY, "My code is 7") == 0
        with server.client.completions.create(stream=True, **ENDLESS) as stream:
            next(stream)
            assert metrics("another-secret") == before != metrics(KEY)
        assert cached_tokens("another-secret", "My code is 7?") == 0
        assert cached_tokens(KEY, "My code is 7?") == len("My code is 7")
        assert post(server, {}, Authorization="Bearer another")[0] == 401
    sent_to_ranks = pickle.dumps(server.commands)
    assert KEY.encode() not in sent_to_ranks and b"another-secret" not in sent_to_ranks


STREAM = ENDLESS | {"stream": True, "logprobs": 20}


def test_the_server_stops_beside_stalled_clients(monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_WHEN_STOPPING", 0.2)
    with in_process(fake.model()) as server:
        clients = [server.stalled_client(ENDLESS, missing=1), server.stalled_client(STREAM)]
        until(lambda: server.metric("rows_running") == 1)
    for client in clients:  # which were open until the server had stopped
        client.close()


def test_a_stalled_client_loses_its_place_but_a_long_reply_does_not(monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE", 0.3)
    with in_process(fake.model()) as server:
        with server.stalled_client(ENDLESS), server.stalled_client(STREAM):
            until(lambda: server.metric("tokens_total") > 0)
            with server.stalled_client(ENDLESS, missing=1) as half_sent:
                half_sent.settimeout(30)
                assert half_sent.recv(1) == b""
            until(lambda: server.metric("rows_running") == 1)
            assert server.metric("requests_open") == 1
        until(lambda: server.metric("requests_open") == 0)
