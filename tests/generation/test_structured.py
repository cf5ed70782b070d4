"""Replies under a JSON schema, of a model whose logits are random, against jsonschema."""

import json

import pytest

from sh_compile.cli import main
from .. import fake
from . import schemas, scripted, tool_templates
from .parsing import TOOLS, Replies, calls_of
from .schemas import response_format

BOOLEAN = response_format({"type": "boolean"})


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_every_reply_that_ends_by_itself_validates(kind, count):
    model = Replies(tool_templates.tokenizer(kind=kind))
    ended = 0
    for seed in range(count):
        schema = schemas.draw(seed)
        reply = model.sampled(model.request(300, response_format=response_format(schema)), seed)
        if reply.ended_by == "eos":
            schemas.validate(reply, schema)
            ended += 1
    assert ended > 0.8 * count


def test_each_row_of_a_batch_has_its_own_format():
    session = scripted.session(fake.model())
    formats = [BOOLEAN, None, response_format({"enum": ["río", "sea"]}), {"type": "json_object"}]
    rows = [{"response_format": each} for each in formats]
    together = session.generate([*"abcd"], 12, per_row=rows)
    assert together == [session.generate(p, 12, **row) for p, row in zip("abcd", rows, strict=True)]
    assert json.loads(together[0]) in (True, False) and json.loads(together[2]) in ("río", "sea")
    assert together[3].lstrip().startswith("{")


@pytest.mark.parametrize("name", ["json in tags", "xml", "channels"])
def test_a_model_may_reason_before_its_json(name):
    model = Replies(tool_templates.tokenizer(name))
    text = model.rendered({"role": "assistant", "content": "true", "reasoning": "{ Hm."})
    ids = model.ids(text.removesuffix("<|im_end|>\n"))
    reply = model.sampled(model.request(response_format=BOOLEAN), 0, ids)
    assert (reply, reply.reasoning) == ("true", "{ Hm.")


def test_with_tools_a_reply_is_a_call_or_fits_the_schema():
    model = Replies(tool_templates.tokenizer("json as text"))
    request = model.request(tools=TOOLS[1:], response_format=BOOLEAN, parallel_tool_calls=False)
    call = model.sampled(request, 0, model.ids("[CALLS]"))
    answer = model.sampled(request, 0, model.ids("false"))
    assert ([name for name, _ in calls_of(call)], answer) == (["weather_map"], "false")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "null"}, "x-guidance": {"lenient": True}}, "not"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "[Uu]nsatisfiable"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "robot"}, "robot"),
        ({"enum": [f"word {number}" for number in range(10**5)]}, "too large"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(schema, cause):
    with pytest.raises(ValueError, match=f"response_format cannot be enforced: .*{cause}"):
        scripted.session(fake.model()).stream("a", response_format=response_format(schema))


def test_a_reply_that_cannot_go_on_says_why():
    with pytest.raises(ValueError, match="bar every token that the schema allows"):
        scripted.session(fake.model()).generate("a", response_format=BOOLEAN, min_new_tokens=99)


def test_the_command_line_takes_a_schema(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("sh_compile.cli.generate.open_model", lambda *_: fake.model())
    (schema := tmp_path / "schema.json").write_text('{"const": {"a": [1]}}')
    assert main(["generate", "fake", "--prompt", "a", "--json-schema", str(schema)]) == 0
    assert json.loads(capsys.readouterr().out) == {"a": [1]}
