"""A traced subgraph says for which sizes its path is the module's."""

import itertools

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim

from sh_compile.backends.onnx.export.builder import Builder
from sh_compile.backends.onnx.subgraphs.conditions import add_conditions

EXAMPLE = 12, 5


class Branching(nn.Module):
    """It computes with ``x`` alone, but may branch on the size of ``other`` too."""

    def __init__(self, test):
        super().__init__()
        self.test = test

    def forward(self, x, other):
        return x + 1 if self.test(x.shape[0], other.shape[0]) else x - 1


def with_conditions(test):
    example = tuple(map(torch.zeros, EXAMPLE))
    program = torch.export.export(Branching(test), example, dynamic_shapes=[{0: Dim.AUTO}] * 2)
    builder = Builder()
    traced = {
        builder.add_input(node.name, node.meta["val"], [node.name]): node.meta["val"]
        for node in program.graph.find_nodes(op="placeholder")
    }
    x = builder.graph.inputs[0]
    builder.add_output("y", x, traced[x], ["x"])
    add_conditions(builder.model, traced)
    return builder.model


TESTS = {
    "an unused input's size": lambda x, other: other < 8,
    "an unused input's size, fixed": lambda x, other: other == 5,
    "both sizes": lambda x, other: x > other + 3,
    "a size that is fixed later": lambda x, other: x * other > 40 and other == 5,
    "a negative quotient, truncated": lambda x, other: torch.sym_int((x - 3 * other) * 0.25) == 0,
}


@pytest.mark.parametrize("name", TESTS)
def test_the_conditions_hold_just_where_the_module_takes_the_traced_path(name):
    test = TESTS[name]
    assert test(*EXAMPLE)
    session = onnxruntime.InferenceSession(ir.to_proto(with_conditions(test)).SerializeToString())
    for x, other in itertools.product(range(2, 20), range(2, 12)):
        given = {"x": np.zeros(x, np.float32), "other": np.zeros(other, np.float32)}
        assert session.run(None, given)[-1].item() == test(x, other), (x, other)


def test_an_input_that_has_no_say_stays_unused():
    x, other = with_conditions(lambda x, other: x > 3).graph.inputs
    assert x.uses()
    assert not other.uses()
