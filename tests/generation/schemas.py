"""Random JSON schemas, of the kinds that applications and pydantic write."""

import json
import random

import jsonschema

NAMES = ["name", "age", "city", "tags", "price", "is open", "größe", 'a"b', "items", "type", "id"]
PATTERNS = [r"^[A-Z]{2}\d{3}$", r"^(red|green)-[a-z]{1,4}$", r"^\+?\d{3,6}$", "^a.c$"]
FORMATS = ["date", "time", "uuid", "ipv4", "email"]


def draw(seed):
    """Return an object's schema, or now and then that of another value."""
    chance = random.Random(seed)
    schema = _value(chance, 2) if seed % 5 == 4 else _object(chance, 2)
    link = {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}
    node = {"type": "object", "properties": {"next": link}, "additionalProperties": False}
    return schema | {"$defs": {"node": node | {"required": ["next"]}}}


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def validate(text, schema):
    validator = jsonschema.Draft202012Validator
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


def _object(chance, depth):
    names = chance.sample(NAMES, chance.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: _value(chance, depth - 1) for name in names},
        "required": [name for name in names if chance.random() < 0.7],
        "additionalProperties": chance.choice([False, False, False, {"type": "boolean"}]),
    }


def _value(chance, depth):
    least = chance.randint(-20, 20)
    choices = [
        {"type": "string"},
        {"type": "string", "minLength": chance.randint(0, 3), "maxLength": chance.randint(3, 12)},
        {"type": "string", "pattern": chance.choice(PATTERNS)},
        {"type": "string", "format": chance.choice(FORMATS)},
        {"type": "integer", "minimum": least, "maximum": least + chance.randint(0, 500)},
        {"type": "integer", "multipleOf": chance.randint(2, 7), "minimum": 0, "maximum": 99},
        {"type": "number", "exclusiveMinimum": least, "maximum": least + 2.5},
        {"type": "boolean"},
        {"type": ["integer", "null"]},
        {"enum": chance.sample(["yes", "no", "é", 3, None, [1], "<|im_end|>"], 3)},
        {"const": {"fixed": least}},
        {"$ref": "#/$defs/node"},
    ]
    if depth > 0:
        some = [_value(chance, depth - 1) for _ in range(2)]
        choices += [
            _object(chance, depth),
            _object(chance, depth),
            {"type": "array", "items": some[0], "minItems": chance.randint(0, 2), "maxItems": 3},
            {"type": "array", "prefixItems": some, "items": False},
            {"anyOf": some},
            {"allOf": [{"type": "integer", "minimum": least}, {"maximum": least + 9}]},
        ]
    return chance.choice(choices)
