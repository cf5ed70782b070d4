"""The ONNX rules that take a short cut, against torch on the same input."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_ir import to_proto

from sh_compile.backends.onnx.export.recorder import Recorder


def assert_same_in_onnx(function, x):
    """Returns the graph that was run."""
    recorder = Recorder({})
    results = recorder.run(function, recorder.add_input("x", x.shape, "float32"))
    for number, result in enumerate(results):
        recorder.add_output(f"y{number}", result, result.shape)
    model = recorder.finish()
    session = onnxruntime.InferenceSession(to_proto(model).SerializeToString())
    for actual, expected in zip(session.run(None, {"x": x.numpy()}), function(x), strict=True):
        np.testing.assert_array_equal(actual, expected.numpy(), strict=True)
    return model.graph


def with_ties(shape, levels, seed):
    return torch.randint(levels, shape, generator=torch.Generator().manual_seed(seed)).float()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from([(800,), (2, 3, 800), (3, 260), (2, 257), (300, 2), (4, 9)]),
    levels=st.sampled_from([1, 200, 10**6]),
    function=st.sampled_from([torch.min, torch.max]),
    keepdim=st.booleans(),
    seed=st.integers(0, 99),
)
def test_an_extreme_is_the_first_among_equals(shape, levels, function, keepdim, seed):
    assert_same_in_onnx(lambda x: function(x, -1, keepdim), with_ties(shape, levels, seed))


def test_a_reshape_that_does_nothing_leaves_an_input_its_type():
    graph = assert_same_in_onnx(lambda x: [x.repeat(1, 2)], with_ties((3, 4), 9, 0))
    assert [node.op_type for node in graph] == ["Tile"]


def test_only_a_block_of_a_long_row_is_searched():
    graph = assert_same_in_onnx(lambda x: x.min(-1), with_ties((3, 800), 200, 0))
    assert "ReduceMin" in {node.op_type for node in graph}


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("part", "sorted_for"),
    [
        (np.s_[:, :7], 7),
        (np.s_[:, :-30], 10),
        (np.s_[:, 1:7], 40),
        (np.s_[:, :8:2], 40),
        (np.s_[:2], 40),
    ],
)
def test_a_sort_goes_only_as_far_as_it_is_used(part, sorted_for, descending):
    def function(x):
        return [y[part] for y in x.sort(dim=1, stable=True, descending=descending)]

    graph = assert_same_in_onnx(function, with_ties((3, 40), 10, 0))
    counts = [node.inputs[1].const_value.numpy().item() for node in graph if node.op_type == "TopK"]
    assert counts == [sorted_for]
