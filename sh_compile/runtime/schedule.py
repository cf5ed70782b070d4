"""When a head frees slots, and where its next token goes.

With budget B and chunk n, a head frees n slots just before it writes its tokens B, B + n, B + 2n,
and so on. No step crosses these points, so results do not depend on how a prompt is split.
"""

from typing import Any, TypeVar

Count = TypeVar("Count", int, Any)  # an integer on the host, or a tensor of them in a graph


def next_slot(seen: Count, budget: Count, chunk: int) -> Count:
    """The slot of the token that follows ``seen`` others. The whole schedule follows from this."""
    past = seen - budget
    freed = (past >= 0) * (past - abs(past) % chunk + chunk)
    return seen - freed


def room(seen: Count, budget: Count, chunk: int) -> Count:
    """How many tokens the head can take from there on, before it must free slots again."""
    return budget - next_slot(seen, budget, chunk)


def is_due(seen: int, budget: int, chunk: int) -> bool:
    """Whether the head must free slots before its next token."""
    return seen > 0 and room(seen - 1, budget, chunk) == 1
