"""Replies under a JSON schema, of a model whose logits are random, against jsonschema."""

import json
from decimal import Decimal, localcontext

import jsonschema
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


@pytest.mark.parametrize("bounds", [(15, 17.5), (-3, 0), (0, 1), (-0.1, 0.3), (-2e9, -17.5)])
@pytest.mark.parametrize("kind", ["number", ["integer", "null"]], ids=str)
def test_an_exclusive_bound_holds_for_the_float_that_a_client_parses(bounds, kind):
    least, most = bounds
    number = {"type": kind, "exclusiveMinimum": least, "exclusiveMaximum": most}
    schema = {"type": "object", "properties": {"enum": number}, "required": ["enum"]}
    replies = Replies(tool_templates.tokenizer())
    grammar = replies.request(response_format=response_format(schema)).output_format.grammar
    steps = [sign * Decimal(10) ** -digits for sign in (1, -1, 0) for digits in (0, 1, 3, 12, 20)]
    with localcontext(prec=400):
        values = [(Decimal(str(bound)) + step).normalize() for bound in bounds for step in steps]
    for value in values:
        text = f'{{"enum": {value:f}}}'
        matcher = replies.factory.formats.grammars.new_matcher(grammar)
        is_allowed = matcher.consume_tokens(replies.ids(text)) and matcher.is_accepting()
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
        assert is_allowed == is_valid or (is_valid and value.as_tuple().exponent < -9), text


def test_a_limit_on_decimals_leaves_a_schemas_own_multiples():
    replies = Replies(tool_templates.tokenizer())
    bounded = {"type": "number", "exclusiveMinimum": 1, "maximum": 30}
    for schema in (bounded | {"multipleOf": 7}, {"allOf": [bounded, {"multipleOf": 7}]}):
        grammar = replies.request(response_format=response_format(schema)).output_format.grammar
        allowed = []
        for value in range(40):
            matcher = replies.factory.formats.grammars.new_matcher(grammar)
            if matcher.consume_tokens(replies.ids(str(value))) and matcher.is_accepting():
                allowed.append(value)
        assert allowed == [7, 14, 21, 28]


def test_a_reply_that_cannot_go_on_says_why():
    with pytest.raises(ValueError, match="bar every token that the schema allows"):
        scripted.session(fake.model()).generate("a", response_format=BOOLEAN, min_new_tokens=99)


def test_the_command_line_takes_a_schema(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("sh_compile.cli.generate.open_model", lambda *_: fake.model())
    (schema := tmp_path / "schema.json").write_text('{"const": {"a": [1]}}')
    assert main(["generate", "fake", "--prompt", "a", "--json-schema", str(schema)]) == 0
    assert json.loads(capsys.readouterr().out) == {"a": [1]}
