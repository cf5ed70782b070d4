"""Makes a model that came quantized ready for capture, or refuses it by its format's name.

compressed-tensors decompresses a model at its first call, and bitsandbytes has kernels that cannot
be traced. A layer of the first whose groups fit our blocks is replaced by one that reads the same
integers through a node of ours, which the pass ``quantize_weights`` then packs.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UnsupportedModelError
from ...ops.checkpoint_weights import DEQUANTIZE_GROUPS, narrow_type
from ...ops.quantized_weights import BLOCK

THEN = (
    "and give weight_bits=8, which adds little to its loss. For the command line, save that model "
    "with save_pretrained"
)
REMEDIES = {
    "bitsandbytes": (
        "Load it afresh, since dequantize() gives wrong weights on some CPUs once a model has run. "
        f"Then call model.dequantize() {THEN}"
    ),
    "compressed-tensors": (
        f"Load it with quantization_config=CompressedTensorsConfig(dequantize=True) {THEN}"
    ),
    "GGUF": "Load it with quantization_config=GgufConfig(dequantize=True)",
}
# All that a layer of compressed-tensors may hold. Anything else would change what it computes.
KNOWN_TENSORS = {
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_zero_point",
    "bias",
}


class GroupedLinear(nn.Module):
    """A linear layer whose weight is integers, with a scale for each group of inputs."""

    def __init__(self, layer: Any, bits: int) -> None:
        super().__init__()
        self.bits = bits
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        scales = layer.weight_scale.detach()
        scales = scales.reshape(-1, scales.shape[-1] if scales.ndim else 1)
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.integers = nn.Parameter(_integers(layer, scales, bits), requires_grad=False)
        self.bias = layer.bias
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        weight = DEQUANTIZE_GROUPS(self.integers, self.scales, self.bits, self.in_features, x.dtype)
        return nn.functional.linear(x, weight, self.bias)


def _integers(layer: Any, scales: Tensor, bits: int) -> Tensor:
    """Return a layer's integers. One that has run has them only as multiples of its scales."""
    stored = layer.weight_packed if hasattr(layer, "weight_packed") else layer.weight
    if not stored.is_floating_point():
        return stored.detach()
    groups = stored.detach().float().unflatten(1, (scales.shape[1], -1))
    levels = (groups / torch.where(scales == 0, 1, scales.float())[..., None]).round_()
    return levels.clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).flatten(1).to(torch.int8)


def replace_quantized_layers(model: nn.Module) -> None:
    """Give a copy of a model layers that can be traced in place of its quantized ones, or raise."""
    for path, module in list(model.named_modules()):
        _refuse_packed(path, module)
        _remove_wrappers(module)
        if (scheme := getattr(module, "quantization_scheme", None)) is not None:
            if reason := _misfit(module):
                raise _refusal(path, "compressed-tensors", reason)
            model.set_submodule(path, GroupedLinear(module, scheme.weights.num_bits))


def _remove_wrappers(module: nn.Module) -> None:
    """Take off compressed-tensors' hook that decompresses, and what it leaves on each module."""
    if (hook := vars(module).pop("ct_decompress_hook", None)) is not None:
        module._forward_pre_hooks.pop(hook.id, None)
    if (offload := sys.modules.get("compressed_tensors.offload.module")) is not None:
        offload.remove_module_offload(module)


def _refusal(path: str, format_name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(path, format_name, f"{reason}. {REMEDIES[format_name]}")


def _refuse_packed(path: str, module: nn.Module) -> None:
    """Refuse the layers of those libraries whose formats are not ours, if they are in use."""
    if (bitsandbytes := sys.modules.get("bitsandbytes.nn")) is not None:
        if isinstance(module, bitsandbytes.Linear4bit):
            raise _refusal(path, "bitsandbytes", "the levels of NF4 and FP4 are not evenly spaced")
        if isinstance(module, bitsandbytes.Linear8bitLt):
            raise _refusal(path, "bitsandbytes", "LLM.int8 multiplies its outliers apart")
    gguf = sys.modules.get("transformers.integrations.gguf.utils")
    if isinstance(module, getattr(gguf, "GgufLinear", ())):
        raise _refusal(path, "GGUF", "its blocks are packed for another library's kernels")


def _misfit(layer: Any) -> str | None:
    """Return why a layer of compressed-tensors cannot be taken as it is, or None if it can."""
    scheme = layer.quantization_scheme
    weights = scheme.weights
    if scheme.input_activations or scheme.output_activations or weights is None:
        return "it quantizes activations"
    if not isinstance(layer, nn.Linear):
        return f"it quantizes a {type(layer).__name__}, and not a linear layer"
    if weights.type != "int" or weights.num_bits not in (4, 8):
        return f"its weights are {weights.num_bits}-bit {weights.type}s"
    if not weights.symmetric:
        return "its groups have zero points"
    if weights.strategy not in ("group", "channel", "tensor"):
        return f"its scales are by {weights.strategy}"
    if weights.strategy == "group" and (
        weights.group_size % BLOCK or layer.in_features % weights.group_size
    ):
        return f"its groups of {weights.group_size} are not whole blocks of {BLOCK} inputs"
    if unknown := sorted(layer.state_dict().keys() - KNOWN_TENSORS):
        return "its inputs are reordered" if "weight_g_idx" in unknown else f"it has {unknown[0]}"
    if layer._forward_hooks or layer._forward_pre_hooks:
        return "a hook changes its input or its result"
    if narrow_type(layer.get_parameter("weight_scale").detach()) is None:
        return "its scales need more than 16 bits"
    return None
