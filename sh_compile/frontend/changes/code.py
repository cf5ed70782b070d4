"""The Python functions that a model's forward pass may run, and the names that they use.

With these, ``watch.py`` tells an attribute that the model maintains itself, such as a mask made on
first use, from one that only the user can have changed.

Calls are followed by name: code that mentions ``rotate`` may run the method of that name of any
module in the model. So the result errs on the side of too many functions.
"""

import dis
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

from torch import nn

ENTRY_POINTS = ("forward", "__call__")
STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL")


class Names(NamedTuple):
    """The names in one function's code, and in the functions that are defined inside it."""

    mentioned: frozenset[str]  # as an attribute, a global variable or a string
    assigned: frozenset[str]
    global_variables: frozenset[str]


class ForwardCode:
    """What the code of a forward pass reads and writes. It keeps no module or closure alive."""

    def __init__(self, modules: Iterable[nn.Module], other_callables: Iterable[object]) -> None:
        """``other_callables`` run too: the hooks, and the ``call`` given to ``transform``."""
        modules = list(modules)
        classes = dict.fromkeys(base for module in modules for base in own_classes(type(module)))
        members = defaultdict[str, list[FunctionType]](list)
        for owner in (*classes, *modules):
            for name, value in vars(owner).items():
                if name in ENTRY_POINTS or not name.startswith("__"):
                    members[name] += _functions_in(value)

        self.mentioned = set(ENTRY_POINTS)
        self.assigned = set[str]()
        todo = [function for name in ENTRY_POINTS for function in members[name]]
        todo += [function for value in other_callables for function in _functions_in(value)]
        own_files = {x.__module__ for x in (*todo, *map(type, modules))}
        reached = dict[FunctionType, None]()
        while todo:
            function = todo.pop()
            if function in reached:
                continue
            reached[function] = None
            names = names_in(function.__code__)
            todo += [f for name in names.mentioned - self.mentioned for f in members[name]]
            todo += [f for value in variables(function).values() for f in _functions_in(value)]
            self.mentioned |= names.mentioned
            self.assigned |= names.assigned

        self.classes = list(classes)
        # Only the variables of the model's own files are watched. Libraries keep state of their
        # own, such as caches, which changes all the time.
        self.functions = [
            weakref.ref(f) for f in reached if f.__module__ in own_files and not _is_hf_wrapper(f)
        ]


def _is_hf_wrapper(function: FunctionType) -> bool:
    """Return whether a function is a transformers decorator's wrapper, named after the model's."""
    home = function.__globals__.get("__name__", "")
    return home != function.__module__ and home.startswith("transformers.utils.")


def own_classes(kind: type) -> list[type]:
    """Return a module's class and its bases, without those that every module has."""
    return [base for base in kind.__mro__ if base not in nn.Module.__mro__]


def variables(function: FunctionType) -> dict[str, object]:
    """Return the global and closure variables that a function reads, with their values."""
    names = names_in(function.__code__).global_variables
    found = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # the variable has been deleted
            continue
    return found


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Return the names that a function's bytecode mentions, assigns, and reads as globals."""
    mentioned = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    assigned = set[str]()
    global_variables = set[str]()
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for previous, instruction in itertools.pairwise(instructions):
        name = instruction.argval
        is_nonlocal = instruction.opname == "STORE_DEREF" and name in code.co_freevars
        is_buffer = instruction.opname == "LOAD_CONST" and previous.argval == "register_buffer"
        if instruction.opname in STORES or is_nonlocal or is_buffer:
            assigned.add(name)
        elif instruction.opname == "LOAD_GLOBAL":
            global_variables.add(name)
    for inner in (names_in(x) for x in code.co_consts if isinstance(x, CodeType)):
        mentioned |= inner.mentioned
        assigned |= inner.assigned
        global_variables |= inner.global_variables
    return Names(frozenset(mentioned), frozenset(assigned), frozenset(global_variables))


def _functions_in(value: object) -> Iterator[FunctionType]:
    """Yield the Python function that runs when the value is called, or read as a property."""
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from _functions_in(value.__func__)
    elif isinstance(value, property):
        yield from _functions_in(value.fget)
    elif isinstance(value, functools.partial | functools.cached_property):
        yield from _functions_in(value.func)
    elif isinstance(value, nn.Module):
        yield from _functions_in(type(value).forward)
    elif callable(value) and not isinstance(value, type):
        call: object = type(value).__call__
        if isinstance(call, FunctionType):
            yield call
