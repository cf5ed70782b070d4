"""When a KV head evicts, and which slot its next token goes to.

With a budget of B slots and a chunk of n, a head frees n slots just before it writes its tokens
number B, B + n, B + 2n, and so on. No step crosses these points, so results do not depend on how a
prompt is split. In all functions, ``seen`` is the number of tokens that the head has been given.
"""

from typing import Any, TypeVar

Count = TypeVar("Count", int, Any)  # a Python integer, or a tensor of them inside a graph


def next_slot(seen: Count, budget: Count, chunk: int) -> Count:
    """Return the slot of the next token, after any eviction that is due."""
    # This also runs on tensors, so it multiplies by a condition in place of an `if`.
    past = seen - budget
    freed = (past >= 0) * (past - abs(past) % chunk + chunk)
    return seen - freed


def room(seen: Count, budget: Count, chunk: int) -> Count:
    """Return how many tokens the head can take from ``next_slot`` on, before it evicts again."""
    return budget - next_slot(seen, budget, chunk)


def is_due(seen: int, budget: int, chunk: int) -> bool:
    """Whether the head is full, and must evict before its next token."""
    return seen > 0 and room(seen - 1, budget, chunk) == 1
