"""Chats are read as users' tools save them, and a fault is reported with its line."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sh_compile.cli.eval_chats import as_plain_text, read_chats
from sh_compile.evaluation.chat_file import parse_chats

ONE = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Río\u2028?"}]
TWO = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "c"},
]
ANSWER = {"role": "assistant", "content": "Saved."}


def lines(*values, **options):
    return "".join(f"{json.dumps(value, ensure_ascii=False, **options)}\n" for value in values)


def share_gpt(messages):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in messages]}


SHAPES = {
    "OpenAI's lines": (lines({"messages": ONE, "top_p": 0}, {"messages": TWO}), [1, 2]),
    "bare lines": (lines(ONE, TWO), [1, 2]),
    "with the saved replies": (lines([*ONE, ANSWER], [*TWO, ANSWER, ANSWER]), [1, 2]),
    "empty lines": (f"\n{lines(ONE)}\n  \n{lines(TWO)}\n", [2, 5]),
    "joined files": (f"{lines(ONE)}\ufeff{lines(TWO)}", [1, 2]),
    "one list": (lines([ONE, {"messages": TWO}]), [1, 1]),
    "an indented list": (lines([ONE, TWO], indent=1), [2, 12]),
    "indented values": (lines(ONE, TWO, indent=1), [1, 11]),
    "a wrapped list": (lines({"a: [": [1], "data": [ONE, TWO]}, indent=1), [6, 16]),
    "a batch file": (lines(*({"body": {"messages": x}} for x in (ONE, TWO))), [1, 2]),
    "ShareGPT": (lines(share_gpt(ONE), share_gpt(TWO)), [1, 2]),
    "a system field": (lines({"system": "Be brief.", "messages": ONE[1:]}, TWO), [1, 2]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_gives_the_same_chats(name):
    text, first_lines = SHAPES[name]
    chats = parse_chats(text, "file")
    assert [chat.messages for chat in chats] == [ONE, TWO]
    assert [chat.line for chat in chats] == first_lines


@pytest.mark.parametrize("text", [lines(*TWO), lines(TWO), lines({"messages": TWO}, indent=2)])
def test_a_file_may_be_one_chat(text):
    assert [chat.messages for chat in parse_chats(text, "file")] == [TWO]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_files_keep_their_lines(encoding, tmp_path):
    (path := tmp_path / "chats").write_bytes(lines(ONE, TWO).replace("\n", "\r\n").encode(encoding))
    assert [(chat.line, chat.messages) for chat in read_chats(str(path))] == [(1, ONE), (2, TWO)]


FAULTS = {
    "line 3, column 1: not valid JSON, in the value that begins on line 2": (
        f"{lines(ONE)}{lines(TWO)[:-2]}\n{lines(ONE)}"
    ),
    "line 2, column 2: not valid JSON: Expecting property": f"{lines(ONE)}{{'messages': []}}",
    "line 1: the JSON is nested too deeply": "[" * 100_000,
    "line 2, chat 2: it has no list of messages": lines(ONE, {"prompt": "Hello"}),
    "line 2, chat 2: message 1 needs a 'role'": lines(ONE, [ONE[0], {"content": "a"}]),
    "line 2: the message needs a 'content'": lines(ONE[0], {"role": "user", "content": 1}),
    "line 1, chat 1: it has no message for the assistant": lines([ONE[0], ANSWER]),
    "line 2, chat 2: it has no message": lines(ONE, {"messages": []}),
    "chat 1: it has '.ud83d', which is only one half": '[{"role": "user", "content": "\\ud83d"}]',
    "line 1, chat 1: tools must be a list": lines({"messages": ONE, "tools": 1}),
    "file has no chats": "[]",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_line(message):
    with pytest.raises(ValueError, match=message):
        parse_chats(FAULTS[message], "file")


KEYS = st.sampled_from(["messages", "conversations", "data", "body", "system", "role", "content"])
JSON = st.recursive(
    st.sampled_from([None, 1, "user", "assistant", "", ONE, TWO[0]]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(JSON, min_size=1, max_size=2), st.sampled_from([None, 1]))
def test_any_json_gives_chats_or_an_error_that_names_the_file(values, indent):
    try:
        chats = parse_chats(lines(*values, indent=indent), "file")
    except ValueError as error:
        assert str(error).startswith("file")
    else:
        assert chats and all(chat.messages[-1]["role"] != "assistant" for chat in chats)


def test_plain_text_spells_out_what_a_terminal_would_obey():
    text = "\x1b]0;title\x07\x9b2J\r\u202e [red]río[/red]\t👩‍🚀\n"
    assert as_plain_text(text) == "\\x1b]0;title\\x07\\x9b2J\\r\\u202e [red]río[/red]\t👩‍🚀\n"
