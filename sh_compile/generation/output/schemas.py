"""What the parser and the grammar need to know of a JSON schema, for a call with keyed arguments.

Such a call is no JSON text, so llguidance cannot be given its schema whole.
"""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

DEFINITIONS = "$defs", "definitions"
# The keywords that no value can violate.
ANNOTATIONS = frozenset(
    ["title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"]
) | {"nullable", "$schema", "$id", "$comment", *DEFINITIONS}
TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
MOST_STEPS = 256  # through references and unions, for one parameter


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Split a schema into those of which a value must fit one. Each has one ``type`` at most."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(MOST_STEPS):
        if not pending:
            return found
        current = pending.pop(0)
        if current is False:
            continue
        current = current if isinstance(current, Mapping) else {}
        own = {key: value for key, value in current.items() if key not in ANNOTATIONS}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        if set(own) == {"$ref"}:
            pending.append(_resolve(own["$ref"], root))
        elif set(own) == {"anyOf"} and isinstance(own["anyOf"], list):
            pending += own["anyOf"]
        elif isinstance(own.get("type"), list):
            pending += [own | {"type": name} for name in own["type"]]
        elif "type" not in own and isinstance(own.get("enum"), list):
            names = dict.fromkeys(TYPES.get(type(value)) for value in own["enum"])
            pending += [own | {"type": name} for name in names]
        else:
            found.append(own)
    raise ValueError("a parameter's unions or references are circular, or too many")


def types_of(parameter: str, parameters: Schema) -> set[str] | None:
    """Return the types that a tool's parameter may have, or None if it may have any."""
    properties = parameters.get("properties")
    if not isinstance(properties, Mapping) or parameter not in properties:
        return None
    try:
        names = [each.get("type") for each in alternatives(properties[parameter], parameters)]
    except ValueError:
        return None
    if not all(isinstance(name, str) for name in names):
        return None
    return {*map(str, names), "integer"} if "number" in names else set(map(str, names))


def _resolve(reference: Any, root: Schema) -> Any:
    for section in DEFINITIONS:
        definitions = root.get(section)
        name = str(reference).removeprefix(f"#/{section}/")
        if isinstance(definitions, Mapping) and name in definitions:
            return definitions[name]
    raise ValueError(f"the reference {str(reference)[:80]} does not lead into $defs")
