"""Calls and reasoning are parsed in the syntax that a template shows. Forced calls are valid."""

import functools
import io
import json
import sys

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from sh_compile.cli import main
from sh_compile.generation import ChatOptions, Tokenizer
from sh_compile.integrations.tokenizing import TransformersTokenizer
from . import scripted, tool_templates
from .parsing import QUESTION, TOOLS, WEATHER, Replies, calling, calls_of
from .tool_templates import PLAIN, SPECIAL, TEMPLATES

ONE_AT_A_TIME = "bare json", "channels"
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
WORDS = ["a", "7", "true", " ", "\n", '"', "'", "\\", "}", ")", ",", "<", "🐕", "{}"]
TEXT = st.lists(st.sampled_from(WORDS), max_size=5).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {"city": TEXT},
    optional={
        "days": st.integers(),
        "hours": st.lists(st.floats(-9, 9), max_size=2),
        "wind": st.booleans(),
    },
)
CALLS = st.lists(
    st.tuples(st.just("weather"), ARGUMENTS) | st.just(("weather_map", {})), min_size=1, max_size=3
)


@functools.cache
def replies(name="json in tags", kind="byte-level"):
    return Replies(tool_templates.tokenizer(name, kind))


def parsed(text, name="json in tags", cuts=range(999), **options):
    return replies(name).parsed(replies(name).request(**options), replies(name).ids(text, cuts))


def with_parameters(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=10)
@given(CALLS, st.sampled_from(["byte-level", "sentencepiece"]), st.sets(st.integers(0, 200)))
def test_a_rendered_call_is_parsed_back_however_it_is_cut(name, calls, kind, cuts):
    calls = calls[:1] if name in ONE_AT_A_TIME else calls
    thought = "" if name == "bare json" else "Hm, <b>."
    model = replies(name, kind)
    text = model.rendered(calling(*calls, reasoning=thought), tools=TOOLS)
    reply = model.parsed(model.request(tools=TOOLS), model.ids(text, cuts))
    assert (calls_of(reply), reply.reasoning, reply) == (calls, thought, "")
    assert reply.ended_by == "tool_calls"
    assert len({call["id"] for call in reply.tool_calls}) == len(calls)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_forced_call_of_random_tokens_fits_its_schema(name):
    choice = {"type": "function", "function": {"name": "weather"}}
    request = replies(name).request(900, tools=TOOLS, tool_choice=choice)
    if name == "xml":  # whose prompt opens the reasoning
        assert request.output_format.begins_in_reasoning
    for seed in range(3):
        ((called, arguments),) = calls_of(replies(name).sampled(request, seed))
        assert called == "weather"
        jsonschema.validate(arguments, WEATHER)


@pytest.mark.parametrize("name", ["xml", "quoted by tokens"])
def test_strings_that_are_no_json_keep_their_constraints(name):
    properties = {
        "code": {"type": "string", "pattern": r"^\d{3}-[a-c]$"},
        "colour": {"$ref": "#/$defs/colour"},
        "note": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 4}, {"type": "null"}]},
    }
    schema = {"properties": properties, "required": [*properties]}
    schema["$defs"] = {"colour": {"enum": ["red", "7"]}}
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    request = replies(name).request(900, tools=with_parameters(schema), **options)
    for seed in range(5):
        ((_, arguments),) = calls_of(replies(name).sampled(request, seed))
        jsonschema.validate(arguments, schema)

    dated = {"properties": {"day": {"type": "string", "format": "date"}}}
    with pytest.raises(ValueError, match="parameters of f cannot be enforced: format"):
        replies(name).request(tools=with_parameters(dated), **options)
    assert replies(name).request(tools=with_parameters(dated)).output_format.tools


@pytest.mark.parametrize(
    ("name", "opening"), [("json in tags", "So.<tool_call>"), ("xml", "Hm.</think>So.<function=")]
)
def test_a_strict_tool_is_held_to_its_schema_once_the_model_has_begun_a_call(name, opening):
    schema = {"properties": {"n": {"enum": [3, 4]}}, "required": ["n"]}
    model = replies(name)
    request = model.request(900, tools=with_parameters(schema, strict=True))
    reply = model.sampled(request, 0, model.ids(opening))
    assert reply == "So." and calls_of(reply)
    assert all(call in (("f", {"n": 3}), ("f", {"n": 4})) for call in calls_of(reply))
    assert model.sampled(request, 0, [*model.ids("</think>No <call."), model.end]).ended_by == "eos"


@pytest.mark.parametrize(
    ("text", "content", "reasoning", "calls"),
    [
        (" Plain. \n", " Plain. \n", "", 0),
        ("<think>\nHm.\n</think>\n\nSo.", "So.", "Hm.", 0),
        ("<think>\nCut off", "", "Cut off", 0),
        ("Say <think>.", "Say <think>.", "", 0),
        (f"Let me see.\n{OSLO}\n{OSLO}", "Let me see.", "", 2),
        (f"<think>Hm.{OSLO}", "", "Hm.", 1),
        (f"{OSLO}\nDone.", "Done.", "", 1),
        (f"A {OSLO[:30]}", f"A {OSLO[:30]}", "", 0),
        (OSLO.replace("weather", "other"), OSLO.replace("weather", "other"), "", 0),
        (f"A <tool_call> is {OSLO}", "A <tool_call> is", "", 1),
    ],
)
def test_the_parts_of_a_reply(text, content, reasoning, calls):
    for cuts in ((), range(999)):
        reply = parsed(text, cuts=cuts, tools=TOOLS)
        assert (reply, reply.reasoning, len(reply.tool_calls)) == (content, reasoning, calls)


def test_a_reply_with_channels_comes_apart():
    text = "<|channel|>analysis<|message|>User<|im_end|><|im_start|>assistant"
    reply = parsed(f"{text}<|channel|>final<|message|>Yes.", "channels")
    assert reply.message == {"role": "assistant", "content": "Yes.", "reasoning_content": "User"}


def test_a_template_may_close_its_calls_only_if_there_are_several():
    source = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
        "{{ '<done>' if loop.last and not loop.first }}{% else %}{{ m.content }}<|im_end|>"
        "{% endfor %}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    model = Replies(tool_templates.tokenizer(source=source))
    for calls in ([("weather", {"city": "Oslo"})], [("weather_map", {})] * 2):
        text = model.rendered(calling(*calls), tools=TOOLS)
        reply = model.parsed(model.request(tools=TOOLS), model.ids(text))
        assert (reply, calls_of(reply)) == ("", calls)


def test_what_only_looks_like_a_call_is_text():
    assert parsed(OSLO) == parsed(OSLO, tools=TOOLS, tool_choice="none") == OSLO
    person = '{"name": "Ada", "age": 36}'
    assert parsed(person, "bare json", tools=TOOLS) == person
    model = replies()
    spelled = [token for character in OSLO for token in model.ids(character)]
    assert model.parsed(model.request(tools=TOOLS), spelled) == OSLO


def test_a_model_that_may_not_call_cannot_begin_to():
    model = replies()
    reply = model.factory.start(model.request(tools=TOOLS, tool_choice="none"), 0, 0)
    scores = np.zeros(model.end + 1, np.float32)
    reply.sampling.processors[0].process(scores)
    assert np.isinf(scores[model.ids("<tool_call>")]).all()
    assert np.isfinite(scores[[*model.ids("<think>So."), model.end]]).all()


def test_arguments_keep_their_digits_and_can_be_sent():
    arguments = '{"a": 1e999, "b": 0.10000000000000000001, "c": "\\ud800"}'
    reply = parsed(OSLO.replace('{"city": "Oslo"}', arguments), tools=TOOLS)
    assert reply.tool_calls[0]["function"]["arguments"] == arguments


def test_a_chat_with_tools_gets_the_ids_of_transformers(tmp_path):
    templates = {"default": scripted.CHATML, "tool_use": TEMPLATES["json in tags"]}
    core = tool_templates.tokenizer().core
    theirs = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=templates)
    theirs.save_pretrained(tmp_path)
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "Rain."}
    expected = theirs.apply_chat_template(
        [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result],
        tools=TOOLS[:1],
        add_generation_prompt=True,
        enable_thinking=False,
    )["input_ids"]
    chat = [*QUESTION, calling(("weather", {"city": "Oslo"})), result]
    for thinking in (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
    ):
        options = ChatOptions.checked(tools=TOOLS[:1], **thinking)
        for ours in (Tokenizer.read(tmp_path), TransformersTokenizer(theirs)):
            assert ours.encode_chat(chat, options=options) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_definition_argument_result_or_variable_makes_a_control_token(name):
    def control_ids(text):
        schema = {"properties": {text: {"enum": [text]}}}
        options = ChatOptions.checked(
            tools=with_parameters(schema, description=text), chat_template_kwargs={"mood": text}
        )
        call = calling((text, {text: text, "list": [text]}))
        call["tool_calls"][0]["id"] = text
        chat = [*QUESTION, call, {"role": "tool", "tool_call_id": text, "content": text}]
        tokenizer = replies(name).tokenizer
        return [
            x for x in tokenizer.encode_chat(chat, options=options) if x in tokenizer.controls.ids
        ]

    assert control_ids("".join(SPECIAL + PLAIN)) == control_ids("word")


def test_a_variable_cannot_replace_a_special_token():
    with pytest.raises(ValueError, match="cannot set eos_token"):
        replies().request(chat_template_kwargs={"eos_token": "<|im_start|>"})


def test_what_a_template_would_drop_is_refused():
    history = [*QUESTION, calling(("weather", {}), ("weather_map", {}))]
    with pytest.raises(ValueError, match=r"leaves a tool call out \(message 1\)"):
        scripted.tokenizer("byte-level").encode_chat(history)
    first_only = TEMPLATES["json in tags"].replace("in m.tool_calls", "in m.tool_calls[:1]")
    with pytest.raises(ValueError, match="leaves a tool call out"):
        tool_templates.tokenizer(source=first_only).encode_chat(history)
    no_calls = Replies(tool_templates.tokenizer(source="{{ tools | tojson }}" + scripted.CHATML))
    with pytest.raises(ValueError, match=r"tools cannot be called: .* leaves a tool call out"):
        no_calls.request(tools=TOOLS)
    history[1]["tool_calls"][0]["function"]["arguments"] = "{"
    with pytest.raises(ValueError, match="'arguments' are not valid JSON"):
        replies().tokenizer.encode_chat(history)


def test_a_template_with_calls_but_no_definitions_gets_them_in_the_system_message():
    source = TEMPLATES["json in tags"].replace("{% if tools %}", "{% if false %}")
    chat = [{"role": "system", "content": "Be brief."}, *QUESTION]
    text = tool_templates.tokenizer(source=source).render(chat, ChatOptions.checked(tools=TOOLS))
    system = text.partition("<|im_end|>")[0]
    assert "Be brief." in system and json.dumps(TOOLS[0]["function"]) in system


@pytest.fixture
def forecaster(monkeypatch):
    def reply(prompt):
        return "It rains.</s>" if "Rain." in prompt else f"<think>Hm.</think>{OSLO}</s>"

    return scripted.model(monkeypatch, tool_templates.tokenizer(), reply, budget=1000)


def test_a_sessions_tool_loop_pins_the_definitions(forecaster):
    session = scripted.session(forecaster)
    cache = session.new_cache()
    messages = list(QUESTION)
    first = session.generate(messages, tools=TOOLS, cache=cache)
    assert (calls_of(first), first.reasoning) == ([("weather", {"city": "Oslo"})], "Hm.")
    result = {"role": "tool", "tool_call_id": first.tool_calls[0]["id"], "content": "Rain."}
    assert (
        session.generate([*messages, first.message, result], tools=TOOLS, cache=cache)
        == "It rains."
    )
    (sequence,) = cache.sequences
    pinned = session.tokenizer.decode(sequence.ids.array[: sequence.pinned].tolist())
    assert pinned.startswith("tools\n[") and pinned.endswith("]\nuser\n")
    with pytest.raises(ValueError, match="need a list of messages"):
        session.generate("a", tools=TOOLS)


def test_the_command_lines_tool_loop(forecaster, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("sh_compile.cli.generate.open_model", lambda *_: forecaster)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Is it raining?\nRain.\n"))
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    arguments = ["--chat", "--tools", str(tools), "--tool-choice", "weather"]
    assert main(["generate", "fake", *arguments]) == 0
    out, err = capsys.readouterr()
    assert out == '{"name": "weather", "arguments": {"city": "Oslo"}}\nIt rains.\n'
    assert "Hm.\n" in err
