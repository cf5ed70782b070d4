"""Makes a schema's exclusive bounds hold for numbers that are parsed as floats.

llguidance compares decimals exactly, so it lets 15.00000000000000000001 pass as more than 15. A
client parses that as 15.0, and finds it invalid. So a number with such a bound gets a limit on its
decimals, in the form of a ``multipleOf``. Moving the bound instead would bar ordinary numbers:
below 0.999999999, llguidance does not allow 0.9.
"""

import json
from collections.abc import Mapping
from typing import Any

from .schemas import ANNOTATIONS, DEFINITIONS, Schema

EXCLUSIVE = "exclusiveMinimum", "exclusiveMaximum"
FLOAT_DIGITS = 15  # decimals of so many significant digits are all different floats
MOST_DECIMALS = 9  # llguidance takes no finer `multipleOf`
# The keywords whose values are data, and those whose values have a schema under each name.
DATA = "const", "enum", "default", "examples"
NAMED_SCHEMAS = "properties", "patternProperties", "dependentSchemas", *DEFINITIONS


def with_limited_decimals(schema: Schema) -> Schema:
    """Return a schema in which no number can round to its exclusive bound."""
    has_multiples = '"multipleOf"' in json.dumps(schema)
    return _limited(schema, has_multiples=has_multiples, is_merged=False)


def _limited(schema: Any, *, has_multiples: bool, is_merged: bool) -> Any:
    """Copy a schema, or a list of them, and add the limits.

    llguidance merges two ``multipleOf`` in 32 bits. So none is added that could meet another.

    Args:
        has_multiples: Whether the whole schema has a ``multipleOf`` of its own anywhere.
        is_merged: Whether another part of the whole schema may apply to the same value.
    """
    if isinstance(schema, list | tuple):
        return [_limited(item, has_multiples=has_multiples, is_merged=is_merged) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    is_merged = is_merged or _merges(schema)
    copy: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in DATA:
            copy[keyword] = value
        elif keyword in NAMED_SCHEMAS and isinstance(value, Mapping):
            may_be_merged = is_merged or keyword in DEFINITIONS
            copy[keyword] = {
                name: _limited(each, has_multiples=has_multiples, is_merged=may_be_merged)
                for name, each in value.items()
            }
        else:
            copy[keyword] = _limited(value, has_multiples=has_multiples, is_merged=is_merged)
    decimals = _decimals(schema)
    if decimals is not None and not (has_multiples and is_merged):
        copy["multipleOf"] = float(f"1e-{decimals}")
    return copy


def _merges(schema: Schema) -> bool:
    """Whether a schema lets a part of it and a ``multipleOf`` elsewhere apply to one value."""
    if any(keyword in schema for keyword in ("allOf", "$ref", "multipleOf", "patternProperties")):
        return True
    is_union = "anyOf" in schema or "oneOf" in schema
    return is_union and len(set(schema) - ANNOTATIONS) > 1


def _decimals(schema: Schema) -> int | None:
    """Return how many decimals a schema's numbers may have, or None if there is to be no limit."""
    if schema.get("type") == "integer" or "enum" in schema or "const" in schema:
        return None
    given = [schema.get(keyword) for keyword in EXCLUSIVE]
    # Floats are dense beside 0: it takes over 300 decimals to round to it.
    bounds = [abs(bound) for bound in given if isinstance(bound, int | float) and bound]
    if not bounds or not all(bound < 10**FLOAT_DIGITS for bound in bounds):
        return None
    decimals = min(MOST_DECIMALS, FLOAT_DIGITS - len(str(int(max(bounds)))))
    is_too_coarse = any(round(bound, decimals) != bound for bound in bounds)
    return None if is_too_coarse else decimals
