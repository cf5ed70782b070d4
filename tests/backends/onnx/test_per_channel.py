"""Exports with a scale for each channel, against the product of the weights in floats."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile.cli import main
from sh_compile.passes import pipeline
from ...models import transformed
from ...promises import INPUTS_QUANTIZED, assert_rows_independent, mean_kl, random_ids

OUTPUTS = 24
BLOCK = 32


def projection(inputs, tail):
    """Return a session of ``tail(x @ blocks)`` after the rewrite, and the weights in floats."""
    drawn = np.random.default_rng(inputs)
    stored = {
        "levels": drawn.integers(-127, 128, (inputs, OUTPUTS), np.int8),
        "scales": drawn.uniform(0.1, 1, (-(-inputs // BLOCK), OUTPUTS)).astype("f"),
        "bias": np.full(OUTPUTS, 1000, "f"),
    }
    stored["scales"][:, 0] = 0
    text = f"""<ir_version: 10, opset_import: ["" : 21]>
        g (float[n,{inputs}] x) => (float[n,{OUTPUTS}] y) {{
            w = DequantizeLinear<axis=0, block_size={BLOCK}>(levels, scales) p = MatMul(x, w) {tail}
        }}"""
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in stored.items())
    for number, node in enumerate(proto.graph.node):
        node.name = f"node_{number}"
    rewritten = ir.to_proto(pipeline.per_channel(ir.from_proto(proto)))
    onnx.checker.check_model(rewritten, full_check=True)
    assert "DequantizeLinear" not in {node.op_type for node in rewritten.graph.node}
    weight = stored["levels"] * stored["scales"].repeat(BLOCK, 0)[:inputs]
    return onnxruntime.InferenceSession(rewritten.SerializeToString()), weight


TAILS = {"y = Neg(p)": lambda p: -p, "y = Add(p, bias)": lambda p: p + 1000}
TAILS["c = Cast<to=1>(p) b = Abs(bias) y = Add(b, c)"] = TAILS["y = Add(p, bias)"]


@given(st.sampled_from([32, 45, 96, 576]), st.sampled_from(list(TAILS)))
def test_each_token_keeps_its_precision_whatever_its_size_and_its_neighbours(inputs, tail):
    session, weight = projection(inputs, tail)
    x = np.random.default_rng(0).standard_normal((5, inputs), "f")
    x[1] *= 1000
    x[2, 7] = 300  # an outlier
    x[3] = 1
    x[4] = 0
    (y,) = session.run(None, {"x": x})
    errors = np.linalg.norm(y - TAILS[tail](x @ weight), axis=1)
    typical = np.linalg.norm(x, axis=1) * np.linalg.norm(weight) / np.sqrt(inputs)
    assert (errors <= 0.02 * typical).all()
    for row in range(len(x)):
        np.testing.assert_allclose(session.run(None, {"x": x[row, None]})[0][0], y[row], rtol=1e-3)
    assert session.run(None, {"x": x[:0]})[0].shape == (0, OUTPUTS)


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_an_export_is_standard_and_like_the_model(name, tmp_path):
    lm = transformed(name, weight_bits=8)
    sh_compile.export_onnx(lm, tmp_path, per_channel=True)
    graph = ir.load(tmp_path / "model.onnx").graph
    kinds = [node.op_type for node in graph]
    assert kinds.count("MatMulInteger") > 4 and "DequantizeLinear" not in kinds
    assert {node.domain for node in graph} == {""}
    exported = sh_compile.load_onnx(tmp_path)
    tokens = random_ids(2, 24)
    assert mean_kl(exported(tokens).logits, lm(tokens).logits) < 2 * INPUTS_QUANTIZED
    assert "for each channel" in str(exported.report)
    assert_rows_independent(exported, 60)


def test_other_weights_and_types_are_refused(tmp_path, capsys):
    with pytest.raises(ValueError, match="needs weight_bits=8"):
        sh_compile.export_onnx(transformed("gpt2"), tmp_path / "a", per_channel=True)
    assert not list(tmp_path.iterdir())
    flags = ["--per-channel", "--weight-bits", "8", "--dtype", "float16"]
    assert main(["export", "no-such-model", *flags, "-o", str(tmp_path / "b")])
    assert "in float32, not in float16" in capsys.readouterr().err
