"""A cache of the results of arithmetic on symbolic sizes, which makes tracing faster.

torch works out the shape of a traced result by adding, multiplying and comparing symbolic sizes,
dozens of times for each operation, and each goes through sympy. The same few expressions come again
and again. ``patches.py`` puts this cache in place.
"""

from collections.abc import Callable
from typing import Any

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

Operation = Callable[[SymNode, SymNode], SymNode]

# These depend on their operands alone. `mod` is left out, because it also reads their ranges.
OPERATIONS = (
    *("add", "sub", "mul", "int_floordiv", "sym_min", "sym_max"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"),
)
MOST_RESULTS = 50_000  # of one operation

_results: dict[str, dict[object, dict[str, Any]]] = {name: {} for name in OPERATIONS}


def cached(name: str, operation: Operation) -> Operation:
    """Wrap the ``SymNode`` method of this name, so that it computes each result only once."""
    results = _results[name]

    def compute(left: SymNode, right: SymNode) -> SymNode:
        env = left.shape_env
        # A tracer that records arithmetic on sizes must see the operation.
        if env is None or type(right) is not SymNode or left.fx_node or get_proxy_mode():
            return operation(left, right)
        # A size without an example value depends on the data, and torch may still rename it.
        if left._hint is None or right._hint is None:
            return operation(left, right)
        key = describe(left), describe(right)
        fields = results.get(key)
        if fields is not None:
            return restored(fields, env)
        result = operation(left, right)
        if len(results) >= MOST_RESULTS:
            results.clear()
        results[key] = stored(result)
        return result

    return compute


def describe(node: SymNode) -> tuple[object, ...]:
    """Return all that arithmetic reads of a size, in a form that holds in any trace."""
    env = node.shape_env
    expression = node.expr if env is not None and env.replacements else node._expr
    return expression, node._hint, node.pytype, node._optimized_summation


def stored(node: SymNode) -> dict[str, Any]:
    """Return the fields of a size, without those that tie it to its trace."""
    return vars(node) | {"shape_env": None, "_expr_cache": None, "_expr_ver": -1}


def restored(fields: dict[str, Any], env: Any) -> SymNode:
    """Return a new size in the shape environment ``env``. Tracers tell sizes apart by identity."""
    node = SymNode.__new__(SymNode)
    node.__dict__.update(fields)
    node.shape_env = env
    return node
