"""The schedule, against a head that is filled one token at a time."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from sh_compile.runtime import schedule


@given(st.integers(1, 30), st.integers(1, 30))
def test_the_host_and_a_graph_follow_one_schedule(chunk, spare):
    budget = chunk + spare - 1
    held = 0
    slots = []
    for seen in range(150):
        assert schedule.is_due(seen, budget, chunk) == (held == budget)
        held -= chunk if held == budget else 0
        assert schedule.room(seen, budget, chunk) == budget - held
        slots.append(held)
        held += 1
    assert [schedule.next_slot(seen, budget, chunk) for seen in range(150)] == slots
    assert schedule.next_slot(torch.arange(150), budget, chunk).tolist() == slots
