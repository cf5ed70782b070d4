"""The operations that a stored graph may name: those that compute tensors, and nothing else.

A folder may come from anyone, and its graph becomes Python code. So an operator is admitted by what
its schema shows, and every string that reaches it is checked.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from ....ops import formula as formulas

LIBRARIES = ("aten", "prims", "sh_compile")
ARITHMETIC = "add sub mul truediv floordiv mod pow neg eq ne lt le gt ge getitem"
# For sizes, and for picking one of several results.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ARITHMETIC.split()},
    **{name: getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "sym_int")},
}

# Types in a schema, as torch names their kinds. Enumerations such as dtypes are integers there.
DATA_TYPES = frozenset(
    f"{name}Type"
    for name in ("Tensor", "Number", "Int", "SymInt", "Float", "Complex", "Bool", "SymBool")
)
SETTING_TYPES = frozenset({"DeviceObjType", "GeneratorType", "StringType"})
# The string arguments that choose among an operator's variants, unlike a file name or a message.
MODES = frozenset(
    {"approximate", "driver", "equation", "indexing", "interpolation", "mode", "norm", "ord", "p"}
    | {"padding", "padding_side", "reduce", "rounding_mode", "side", "UPLO"}
)
PLAIN_TEXT = re.compile(r"[\w ,.>-]*", re.ASCII)
FORMULA = "score"  # the argument of our attention operators that holds a score formula


def name_of(function: Callable[..., Any]) -> str:
    """Return the name under which a graph stores a function, or raise if it may not."""
    if isinstance(function, OpOverload) and computes_tensors(function):
        return str(function)
    if FUNCTIONS.get(function.__name__) is function:
        return function.__name__
    raise ValueError(f"the graph calls {function}, which is not a tensor operation of torch")


def find_operation(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the function of this name, or raise unless a graph may call it on these arguments."""
    if name in FUNCTIONS:
        if kwargs or any(isinstance(x, str) for x in tree_leaves(list(args))):
            raise ValueError(f"{name} takes only numbers and tensors")
        return FUNCTIONS[name]
    operation = _overload(name)
    if operation is None or not computes_tensors(operation):
        raise ValueError(f"{name} is not a tensor operation")
    parameters = [parameter.name for parameter in operation._schema.arguments]
    if len(args) > len(parameters) or not kwargs.keys() <= set(parameters):
        raise ValueError(f"{name} does not take these arguments")
    for parameter, value in (*zip(parameters, args, strict=False), *kwargs.items()):
        for text in (x for x in tree_leaves(value) if isinstance(x, str)):
            if parameter == FORMULA:
                _check_formula(text)
            elif not PLAIN_TEXT.fullmatch(text):
                raise ValueError(f"{name} does not take {text!r}")
    return operation


def computes_tensors(operation: OpOverload) -> bool:
    """Return whether all that the operator can do is to turn tensors and numbers into others.

    That leaves out TorchScript's built-ins, which save files and set flags, the operators that are
    called for their effect alone, and those that take a file name, a storage or a stream.
    """
    schema = operation._schema
    writes_cache = operation.namespace == "sh_compile" and schema.is_mutable
    if operation.namespace not in LIBRARIES or not (schema.returns or writes_cache):
        return False
    results = {_kind(result.type) for result in schema.returns}
    kinds = {parameter.name: _kind(parameter.type) for parameter in schema.arguments}
    strings = {name for name, kind in kinds.items() if kind == "StringType"}
    return (
        torch._C._dispatch_has_kernel(operation.name())
        and "TensorType" in {*results, *kinds.values()}
        and results <= DATA_TYPES
        and set(kinds.values()) <= DATA_TYPES | SETTING_TYPES
        and (strings <= MODES or operation.namespace == "sh_compile")
    )


def _overload(name: str) -> OpOverload | None:
    parts = re.fullmatch(r"(\w+)\.(\w+)\.(\w+)", name, re.ASCII)
    if parts is None or parts[1] not in LIBRARIES:
        return None
    packet = getattr(getattr(torch.ops, parts[1]), parts[2], None)
    overload = getattr(packet, parts[3], None)
    return overload if isinstance(overload, OpOverload) else None


def _kind(schema_type: Any) -> str:
    while schema_type.kind() in ("OptionalType", "ListType"):
        schema_type = schema_type.getElementType()
    return schema_type.kind()


def _check_formula(text: str) -> None:
    """Raise unless each function of ``torch`` that a score formula names is a tensor operation."""
    try:
        calls = [x for x in formulas.walk(formulas.parse(text)) if isinstance(x, formulas.Apply)]
    except SyntaxError as error:
        raise ValueError(f"{text!r} is not a formula") from error
    for name in {call.op for call in calls} - {"table", "int", "float", "bool", *formulas.NARROW}:
        packet = getattr(torch.ops.aten, name, None)
        overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
        if not any(computes_tensors(getattr(packet, overload)) for overload in overloads):
            raise ValueError(f"a formula calls {name}, which is not a tensor operation")
