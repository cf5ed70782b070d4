"""The captures of decode steps, on steps that are small functions and no models."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import fx
from torch._dynamo.backends.registry import register_backend

from sh_compile.backends.torch import cuda_graphs
from sh_compile.backends.torch.blocks import CompiledBlock
from sh_compile.backends.torch.cuda_graphs import StepGraphs
from sh_compile.backends.torch.uploads import upload
from sh_compile.ops.experts import NOBODY, grouped_linear

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")


def add(inputs, state):
    """Add the input to the state, and return twice the sum."""
    return [2 * state[0].add_(inputs[0])]


def take(graphs, state, number=1, step=add):
    return graphs.run(step, [np.full(len(state), number)], [state])[0].tolist()


def zeros(size=2):
    return torch.zeros(size, dtype=torch.int64, device=GPU)


def test_uploads_keep_their_values_while_the_device_is_behind():
    arrays = [np.arange(6).reshape(2, 3).T, np.ones(3, np.float32), np.empty((4, 0), np.int64)]
    busy = torch.ones(512, 512, device=GPU)
    uploaded = []
    for number in range(20):
        busy = busy @ busy / len(busy)
        uploaded.append(upload([x + number for x in arrays], GPU))
    for number, tensors in enumerate(uploaded):
        for tensor, array in zip(tensors, arrays, strict=True):
            np.testing.assert_array_equal(tensor.cpu().numpy(), array + number, strict=True)
            assert tensor.data_ptr() % 16 == 0


def test_each_step_is_taken_once_and_its_logits_outlast_the_next():
    graphs = StepGraphs(GPU, [])
    first, second = zeros(), zeros()
    logits = [graphs.run(add, [np.array([1, 2])], [state])[0] for state in [first, second] * 3]
    assert [x.tolist() for x in logits] == [[2, 4], [2, 4], [4, 8], [4, 8], [6, 12], [6, 12]]
    assert len(graphs.captured) == 2


def test_a_graph_keeps_no_cache_alive_and_writes_only_to_the_one_that_is_given():
    graphs = StepGraphs(GPU, [])
    state = zeros()
    take(graphs, state)
    storage = weakref.ref(state.untyped_storage())
    del state
    assert storage() is None
    strangers = [zeros() for _ in range(8)]  # one of them is likely to get that memory
    state = zeros()
    assert [take(graphs, state), take(graphs, state)] == [[2, 2], [4, 4]]
    assert not torch.stack(strangers).any()
    assert [take(graphs, x, 3) for x in strangers] == [[6, 6]] * 8


def test_weights_that_move_are_read_in_their_new_place():
    weight = torch.nn.Parameter(torch.ones(2, device=GPU))
    graphs = StepGraphs(GPU, [weight])
    state = zeros()

    def scaled(inputs, state):
        return [weight * inputs[0]]

    assert [take(graphs, state, step=scaled) for _ in range(2)] == [[1, 1]] * 2
    weight.data = torch.full_like(weight, 5)
    assert [take(graphs, state, step=scaled) for _ in range(2)] == [[5, 5]] * 2


def test_the_graph_that_was_used_longest_ago_is_dropped(monkeypatch, counted):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    graphs = StepGraphs(GPU, [])
    often = zeros()
    others = [zeros() for _ in range(5)]
    with counted() as seen:
        for other in others:
            take(graphs, often)
            take(graphs, other)
    assert len(seen.captures) == 1 + len(others) and len(graphs.captured) == 2


def test_a_batch_that_grows_does_not_keep_the_memory_of_every_size(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_SPARE_BYTES", 2**25)
    graphs = StepGraphs(GPU, [])
    block = zeros(6)

    def hungry(inputs, state):
        scratch = torch.ones(len(state[0]), 3 * 2**20, device=GPU)  # 12 MiB a row
        return [add(inputs, state)[0] * scratch[:, 0].long()]

    for rows in range(1, 7):
        assert take(graphs, block[:rows], step=hungry)[0] == 2 * rows
    assert len(graphs.captured) < 6
    assert take(graphs, block, step=hungry)[0] == 14


def test_a_step_that_cannot_be_captured_runs_all_the_same():
    def waiting(inputs, state):
        return [add(inputs, state)[0] * int(inputs[0][0])]

    graphs = StepGraphs(GPU, [])
    state = zeros()
    with pytest.warns(UserWarning, match="could not be captured"):
        assert take(graphs, state, step=waiting) == [2, 2]
    assert take(graphs, state, 2, step=waiting) == [12, 12]
    assert torch.rand(1, device=GPU) < 1


def test_experts_are_captured_and_follow_a_new_choice():
    rows = torch.randn(5, 8, device=GPU)
    weights = torch.randn(3, 8, 4, device=GPU)
    graphs = StepGraphs(GPU, [weights])
    for choice in ([0, 0, 0, 0, 0], [2, 1, NOBODY, 1, 0], [1, 2, 2, 2, NOBODY]):
        (result,) = graphs.run(
            lambda inputs, state: [grouped_linear(*state, weights, *inputs)],
            [np.array(choice)],
            [rows],
        )
        for x, expert, y in zip(rows, choice, result, strict=True):
            expected = torch.zeros_like(y) if expert == NOBODY else x @ weights[expert]
            torch.testing.assert_close(y, expected)
    assert None not in graphs.captured.values()


def test_one_thread_captures_at_a_time():
    inside = set()
    together = []

    def step(inputs, state):
        inside.add(threading.get_ident())
        time.sleep(0.01)
        together.append(len(inside))
        inside.remove(threading.get_ident())
        return add(inputs, state)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: take(StepGraphs(GPU, []), zeros(), step=step), range(8)))
    assert set(together) == {1}


@register_backend
def autotuning(gm, example_inputs):
    """Waits for the whole device when its code runs, as Inductor does to time a kernel."""

    def run(*inputs):
        torch.cuda.synchronize()
        return gm(*inputs)

    return run


def test_autotuning_in_another_thread_waits_for_a_capture():
    doubling = fx.symbolic_trace(lambda x: (2 * x,))
    block = CompiledBlock(doubling, [(2,)], backend="autotuning", recurs=False, title="a block")
    x = zeros()
    block.run_block(x)  # so that tracing does not outlast the capture
    tunings = []

    def step(inputs, state):
        if torch.cuda.is_current_stream_capturing():
            tunings.append(pool.submit(torch.no_grad()(block.run_block), x))
            time.sleep(0.3)
        return add(inputs, state)

    with ThreadPoolExecutor(1) as pool:
        take(StepGraphs(GPU, []), zeros(), step=step)
    assert [tuning.exception() for tuning in tunings] == [None]
