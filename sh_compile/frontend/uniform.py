"""Tensors whose entries are all the same number, such as the attention mask of ones that we supply.

Their sizes are symbolic, so they cannot be computed as other constants are. But a model may ask
``mask.all()``, ``0 in mask`` or ``mask.sum() == mask.numel()``, and that one number gives the
answer. So the number, called the tensor's *entry*, is followed through the model's calls.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

Entry = bool | int | float | torch.SymInt | torch.SymBool
EntryOf = Callable[[Tensor], Entry | None]  # None for a tensor that is not known to be uniform

FILLS = {"ones": 1, "zeros": 0}
# Each entry of the result is an entry of the first operand.
MOVING = frozenset({
    "getitem", "view", "reshape", "expand", "expand_as", "unsqueeze", "squeeze", "flatten",
    "transpose", "permute", "repeat", "contiguous", "clone", "detach", "cpu", "amax", "amin",
    "mean",
})  # fmt: skip
CASTS = frozenset({"to", "type_as", "bool", "int", "long", "float", "half", "bfloat16", "double"})
# These also take a symbolic entry, which a sum along the tokens has.
OPERATORS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul"})
POINTWISE = OPERATORS | {
    "rsub", "radd", "rmul", "neg", "invert", "and", "or", "logical_not", "logical_and",
    "logical_or", "masked_fill",
}  # fmt: skip
CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "__bool__": bool,
    "is_nonzero": bool,
    "__int__": int,
    "__index__": int,
    "__float__": float,
    "item": lambda entry: entry,
}


def answer(name: str, args: Any, entry_of: EntryOf) -> Any:
    """Return what a question about uniform tensors gives, or None if this is no such question."""
    if not args or not isinstance(x := args[0], Tensor) or (entry := entry_of(x)) is None:
        return None
    if name in CONVERSIONS and all(isinstance(size, int) and size == 1 for size in x.shape):
        return CONVERSIONS[name](entry)
    if name == "__contains__" and isinstance(args[1], int | float):
        return bool(entry == args[1])
    if name == "equal" and (other := entry_of(args[1])) is not None:
        return bool(x.shape == args[1].shape and entry == other)
    return None


def entry_of_result(
    func: Any, args: Any, kwargs: Any, result: Any, entry_of: EntryOf
) -> Entry | None:
    """Return the number that fills the result of a call, if it is known."""
    if not isinstance(result, Tensor):
        return None
    entry = _entry(func, args, kwargs, result, entry_of)
    if entry is None or not all(statically_known_true(size >= 1) for size in result.shape):
        return None  # of a tensor that may be empty, one entry tells nothing
    return entry


def _entry(func: Any, args: Any, kwargs: Any, result: Tensor, entry_of: EntryOf) -> Entry | None:
    name = getattr(func, "__name__", "")
    is_cast = name in CASTS
    name = name.strip("_") if name.startswith("__") else name
    kind = name.removeprefix("new_").removesuffix("_like")
    if kind in FILLS:
        return _as_type(FILLS[kind], result.dtype)
    if kind == "full":
        value = kwargs.get("fill_value", args[-1] if args else None)
        return _as_type(value, result.dtype) if isinstance(value, int | float) else None
    if not args or not isinstance(args[0], Tensor) or (entry := entry_of(args[0])) is None:
        return None
    others = [x for x in tree_leaves((args[1:], kwargs)) if isinstance(x, Tensor)]
    if is_cast:
        return _as_type(entry, result.dtype)
    if name in ("any", "all"):
        return entry if args[0].dtype == torch.bool else entry != 0
    if name in (*MOVING, "max", "min") and not others and result.dtype == args[0].dtype:
        return entry
    if name in ("sum", "count_nonzero") and isinstance(entry, int | float) and entry in (0, 1):
        count = math.prod(args[0].shape) // math.prod(result.shape)
        # A narrower float would round a long count.
        is_exact = result.dtype in (torch.int64, torch.float64)
        return count * int(entry) if is_exact else None
    if name in POINTWISE and not kwargs and all(entry_of(x) is not None for x in others):
        return _pointwise(func, name, args, entry_of)
    return None


def _pointwise(func: Any, name: str, args: Any, entry_of: EntryOf) -> Entry | None:
    """Return the entry of a pointwise call, by making the call on one entry of each operand."""
    entries = tree_map_only(Tensor, entry_of, args)
    if not all(isinstance(entry, int | float) for entry in entries):
        is_whole = all(isinstance(entry, int | torch.SymInt) for entry in entries)
        return getattr(operator, name)(*entries) if is_whole and name in OPERATORS else None

    def one_entry(x: Tensor) -> Tensor:  # of the same rank, on which type promotion depends
        return torch.tensor(entry_of(x), dtype=x.dtype, device="cpu").view([1] * x.ndim)

    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return func(*tree_map_only(Tensor, one_entry, args)).item()


def _as_type(entry: Entry, dtype: torch.dtype) -> Entry | None:
    """Return an entry as a cast to ``dtype`` leaves it, or None if that is not known."""
    if not isinstance(entry, int | float):
        return entry if dtype == torch.int64 and isinstance(entry, torch.SymInt) else None
    if dtype.is_complex:
        return None
    exact = torch.float64 if isinstance(entry, float) else torch.int64
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return torch.tensor(entry, dtype=exact, device="cpu").to(dtype).item()
