"""With our caches of symbolic shapes, a trace is what it would be without them."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from sh_compile.frontend import patches, shape_cache

GAIN = torch.nn.Parameter(torch.ones(1), requires_grad=False)
WEIGHTS = [torch.nn.Parameter(torch.ones(n, 1), requires_grad=False) for n in (2, 5)]
OPERATIONS = {
    "scale by a weight": lambda x: GAIN * x,
    "project": lambda x: torch.ops.aten.linear(x[..., :1].float(), WEIGHTS[0]),
    "project wider": lambda x: torch.ops.aten.linear(x[..., :1].float(), WEIGHTS[1]),
    "add a float": lambda x: x + 1.0,
    "add an integer": lambda x: x + 1,
    "broadcast": lambda x: x + x.new_ones(6),  # which may fix a size
    "cut short": lambda x: x[..., :8],  # which may ask whether a size is over 8
    "cut the first": lambda x: x[1:],
    "bound": lambda x: torch._check(x.shape[-1] <= 8) or x,
    "transpose": lambda x: x.transpose(0, -1),
    "contiguous": lambda x: x.contiguous(),
    "flatten": lambda x: x.reshape(1, -1),
    "join": lambda x: torch.cat([x, x], -1),
    "halve": lambda x: x.chunk(2, -1)[-1],
    "to float": lambda x: x.float(),
    "expand": lambda x: x[None].expand(2, *x.shape),
    "sort": lambda x: x.sort()[1],
    "select": lambda x: x[x > 0][None],  # whose size depends on values
}


def traced(names, length, caching, whole=False):
    """Return all that can be seen of each result, and the guards that the trace ends with.

    With ``whole``, operations such as ``linear`` are not taken apart, as in a sketch.
    """
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    mode.cache_enabled = False
    sizes = StatelessSymbolicContext([DimDynamic.DYNAMIC] * 2)
    x = mode.from_tensor(torch.zeros(3, length, dtype=torch.int64), symbolic_context=sizes)
    seen = []
    caches = patches.exclusive() if caching else contextlib.nullcontext()
    with caches, patches.quietly(), enable_python_dispatcher(), torch.inference_mode(whole), mode:
        for name in names:
            try:
                result = OPERATIONS[name](x)
            except RuntimeError as error:
                seen.append(type(error))
                break
            shares_memory = result.untyped_storage()._cdata == x.untyped_storage()._cdata
            layout = str((result.shape, result.stride(), result.storage_offset()))
            memory = str(result.untyped_storage().nbytes()), result._base is None, shares_memory
            seen.append((layout, result.dtype, memory, result is x))
            x = result
    return seen, {guard.expr for guard in mode.shape_env.guards}


@given(st.lists(st.sampled_from(list(OPERATIONS)), min_size=2, max_size=5), st.booleans())
def test_results_and_guards_are_those_of_torch(names, whole):
    for length in (6, 11):
        expected = traced(names, length, caching=False, whole=whole)
        assert traced(names, length, caching=True, whole=whole) == expected
        assert traced(names, length, caching=True, whole=whole) == expected


def test_a_result_that_rests_on_a_guard_does_not_serve_a_trace_without_it():
    names = ["broadcast", "cut short"]
    traced(["bound", *names], 6, caching=True)
    traced(names, 6, caching=True)
    for some in (names, names[:1], names[1:]):
        assert traced(some, 6, caching=True) == traced(some, 6, caching=False)
    assert traced(names, 6, caching=True)[1]


def test_a_second_trace_works_out_nothing_anew(monkeypatch):
    names = ["add a float", "transpose", "join", "sort"]
    traced(names, 6, caching=True)
    monkeypatch.setattr(shape_cache, "_remember", lambda *_: pytest.fail("it was not remembered"))
    traced(names, 6, caching=True)
