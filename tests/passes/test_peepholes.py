"""Each ONNX peephole, before and after, and run both ways."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from sh_compile.passes import pipeline

CASES = {
    "transposes merge": (
        "t = Transpose<perm=[2,1,0,3]>(x) v = Transpose<perm=[0,1,3,2]>(t)", "Transpose"),
    "transposes cancel": (
        "t = Transpose<perm=[2,3,0,1]>(x) v = Transpose<perm=[2,3,0,1]>(t)", ""),
    "a size of 1 moves": ("v = Transpose<perm=[0,2,1,3]>(x)", "Reshape"),
    "data moves": ("v = Transpose<perm=[0,1,3,2]>(x)", "Transpose"),
    "reshapes merge": (
        "t = Reshape<allowzero=0>(x, flat) v = Reshape<allowzero=0>(t, rows)", "Reshape"),
    "the transpose goes last": (
        "t = Transpose<perm=[0,1,3,2]>(x) v = Unsqueeze(t, two)", "Unsqueeze Transpose"),
    "another transpose stays": (
        "t = Transpose<perm=[3,1,2,0]>(x) v = Unsqueeze(t, two)", "Transpose Unsqueeze"),
    "a sort is cut": ("t, i = TopK<axis=3>(x, four) v = Slice(t, zero, two, three, one)", "TopK"),
    "a sort's middle is not": (
        "t, i = TopK<axis=3>(x, four) v = Slice(t, one, two, three, one)", "TopK Slice"),
    "bytes are widened": (
        "b = Cast<to=2>(x) t = Cast<to=1>(b) v = Mul(t, half)", "Cast DequantizeLinear"),
    "integers are not": ("b = Cast<to=6>(x) t = Cast<to=1>(b) v = Mul(t, half)", "Cast Cast Mul"),
    "nor by a tensor": ("b = Cast<to=2>(x) t = Cast<to=1>(b) v = Mul(t, x)", "Cast Cast Mul"),
}  # fmt: skip
CONSTANTS = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3},
    int64[1] four = {4}, int64[1] flat = {-1}, int64[2] rows = {-1, 4}, float half = {0.5}"""


def result(model, given=None):
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    x = np.random.default_rng(0).uniform(0, 99, (2, 1, 3, 4)).astype("f")
    return session.run(None, given or {"x": x})


@pytest.mark.parametrize("name", CASES)
def test_before_and_after(name):
    body, expected = CASES[name]
    text = f"""<ir_version: 8, opset_import: ["" : 18]>
        g (float[batch,1,3,4] x) => (float[] y) <{CONSTANTS}> {{ {body} y = Neg(v) }}"""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text)))
    before = result(model)
    model = pipeline.tidy_onnx(model)
    assert [node.op_type for node in model.graph] == [*expected.split(), "Neg"]
    np.testing.assert_array_equal(result(model), before, strict=True)


ROPE = """{x}s = Reshape<allowzero=0>({x}, {x}_heads) {x}c = Mul({x}s, {cos})
    {x}t = MatMul({x}s, {turn}) {x}u = Mul({x}t, sin) {x}r = Add({x}c, {x}u)"""
HEADS = """int64[3] q_heads = {-1, 2, 2}, int64[3] k_heads = {-1, 1, 2}, int64[3] parts = {4, 2, 2},
    float[2,2] turn = {0, 1, -1, 0}, float[2,2] alike = {0, 1, -1, 0},
    float[2,2] back = {0, -1, 1, 0}, float half = {0.5}"""
# How the keys are turned, what else is done, and the numbers of Reshapes and MatMuls that stay.
JOINS = {
    "queries and keys turn at once": ("cos", "alike", "z = Neg(vs)", (1, 1)),
    "not by other angles": ("sin", "turn", "z = Neg(vs)", (1, 2)),
    "nor by another matrix": ("cos", "back", "z = Neg(vs)", (1, 2)),
    "nor if the plain keys are read": ("cos", "turn", "z = Add(vs, ks)", (1, 2)),
    "the unscaled queries stay as they are": ("cos", "turn", "z = Add(vs, qr)", (1, 1)),
    "a part that is also read flat": ("cos", "turn", "z = Add(vs, k)", (3, 2)),
}


@pytest.mark.parametrize("name", JOINS)
def test_heads_are_joined_only_where_that_changes_nothing(name):
    cos, turn, more, expected = JOINS[name]
    text = f"""<ir_version: 8, opset_import: ["" : 18]>
        g (float[3,8] x, float[3,1,2] cos, float[3,1,2] sin) => (float[] y, float[] z) <{HEADS}> {{
            q, k, v = Split<axis=1>(x, parts) vs = Reshape<allowzero=0>(v, k_heads)
            {ROPE.format(x="q", cos="cos", turn="turn")} {ROPE.format(x="k", cos=cos, turn=turn)}
            scaled = Mul(qr, half) y = Sub(scaled, kr) {more}
        }}"""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text)))
    drawn = np.random.default_rng(0)
    given = {x.name: drawn.random(x.shape.numpy(), "f") for x in model.graph.inputs}
    before = result(model, given)
    model = pipeline.tidy_onnx(model)
    kinds = [node.op_type for node in model.graph]
    assert (kinds.count("Reshape"), kinds.count("MatMul")) == expected
    for ours, theirs in zip(result(model, given), before, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
