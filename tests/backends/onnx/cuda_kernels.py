"""The operators and types that ONNX Runtime's CUDA provider runs at opset 18.

From docs/OperatorKernels.md of ONNX Runtime, for the operators that an export can hold.
"""

import onnx

FLOATS = {"FLOAT", "FLOAT16"}
NUMBERS = FLOATS | {"INT32", "INT64"}
ALL = NUMBERS | {"UINT8", "BOOL"}

KERNELS = {
    operator: types
    for operators, types in [
        ("Cast Concat Expand Gather GatherElements Identity Reshape ScatterElements", ALL),
        ("ScatterND Shape Slice Split Squeeze Transpose Unsqueeze", ALL),
        ("Abs Add CumSum Div Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul", NUMBERS),
        ("Neg Pow ReduceMax ReduceMin ReduceSum Sub Tile TopK", NUMBERS),
        ("Ceil Conv Cos Erf Exp Floor Gemm LayerNormalization Log MatMul Pad Reciprocal", FLOATS),
        ("Clip Relu Round Sigmoid Sin Softmax Softplus Sqrt Tanh", FLOATS),
        ("ReduceMean ReduceProd", FLOATS | {"INT32"}),
        ("Range", NUMBERS - {"FLOAT16"}),
        ("Equal", NUMBERS | {"BOOL"}),
        ("Where", NUMBERS | {"UINT8"}),
        ("DequantizeLinear", {"UINT8"}),
        ("And Not Or Xor", {"BOOL"}),
    ]
    for operator in operators.split()
}


def without_a_kernel(model):
    """The (operator, type) pairs of a model that would fall back to the CPU."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    used = {
        (node.op_type, onnx.TensorProto.DataType.Name(types[node.input[node.op_type == "Where"]]))
        for node in graph.node
    }
    return {(operator, kind) for operator, kind in used if kind not in KERNELS.get(operator, ())}
