"""The weights that a quantized graph stands for, as floats."""

import copy

import torch
from transformers.pytorch_utils import Conv1D

from sh_compile.ops import quantized_weights as ops
from sh_compile.passes import attribute, op


def stored_matrices(lm):
    """Yield the bits and the matrix [outputs, inputs] of each quantized node, and each expert."""
    gm = lm.graph_module
    for node in gm.graph.nodes:
        if not op(node).startswith("rounded_"):
            continue
        packed, scales = (attribute(gm, n) for n in node.args[1:3])
        is_lookup = node.target is ops.QUANTIZED_EMBEDDING
        scaled = next(iter(node.users)) if is_lookup else node.args[0]
        has_factors = op(scaled) == "mul" and "factors" in str(scaled.args[1])
        factors = attribute(gm, scaled.args[1]).float() if has_factors else None
        for own in zip(packed, scales, strict=True) if packed.ndim == 6 else [(packed, scales)]:
            levels, steps = ops.by_output(*own)
            matrix = (levels * steps[..., None]).flatten(1)
            if factors is not None:
                matrix = matrix[:, : len(factors)] * factors
            yield ops.bits_of(packed), matrix if is_lookup else matrix[: node.args[3]]


def quantized_likewise(model, lm):
    """Copy the model, and give each weight the stored rows that are near it, if there are any."""
    model = copy.deepcopy(model)
    stored = [matrix for _, matrix in stored_matrices(lm)]
    turned = [m.weight for m in model.modules() if isinstance(m, Conv1D)]
    # A short convolution's few weights would be near some row by chance.
    for weight in (p for p in model.parameters() if p.ndim > 1 and p.shape[-1] > 8):
        matrices = weight.T if any(weight is x for x in turned) else weight
        for matrix in matrices if weight.ndim == 3 else [matrices]:
            outputs, inputs = matrix.shape
            for whole in (m[:, :inputs] for m in stored if m.shape[1] >= inputs):
                first = int((whole - matrix[-1]).norm(dim=1).argmin()) + 1 - outputs
                rows = whole[max(first, 0) : first + outputs]
                if rows.shape == matrix.shape and (rows - matrix).norm() < 0.2 * matrix.norm():
                    matrix.copy_(rows)
                    break
    return model


def with_outliers(model, times):
    """Make one in 32 of a llama's normalised channels larger, and leave its function as it is."""
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.weight[::32] *= times
        readers = attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj
        for reader in readers:
            reader.weight[:, ::32] /= times
    return model


def packed_tensors(lm):
    return [x for x in lm.graph_module.buffers() if x.dtype in (torch.uint8, torch.int16)]
