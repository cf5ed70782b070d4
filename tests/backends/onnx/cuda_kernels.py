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


# The first of an operator's inputs that its CUDA kernel reads on the CPU.
READ_ON_CPU = {"Range": 0} | {
    operator: 1
    for operator in KERNELS
    if operator.startswith("Reduce")
    or operator
    in ("Expand", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze")
}


def copied_between_devices(model):
    """The operators that would need an input copied to the GPU or from it.

    As in fallback_cpu_capability.cc: shapes are on the CPU, and a node follows them there if all
    its other inputs are the graph's own or constants, unless its CUDA kernel reads them there.
    """
    constants = {weight.name for weight in model.graph.initializer}
    given = constants | {x.name for x in model.graph.input}
    on_cpu = set()
    copying = set()
    for node in model.graph.node:
        first = READ_ON_CPU.get(node.op_type, len(node.input))
        data, sizes = (set(x) - constants - {""} for x in (node.input[:first], node.input[first:]))
        if not data and node.op_type != "Range" and not sizes:  # folded into a constant
            constants |= set(node.output)
        elif data & on_cpu and data <= on_cpu | given and not sizes:
            on_cpu |= set(node.output)
            copying |= {node.op_type} if data - on_cpu else set()
        elif node.op_type == "Shape":
            on_cpu |= set(node.output)
        elif data & on_cpu or sizes - on_cpu:
            copying.add(node.op_type)
    return copying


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
