"""Weights as a safetensors file."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # the library's own file would be private
    safetensors.torch.save_file(_apart(weights), path)
    path.chmod(mode)


def _apart(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only tensors that are contiguous, and alone in their memory."""
    owners = {x.untyped_storage().data_ptr(): name for name, x in weights.items()}
    return {
        name: x
        if name in owners.values()
        and x.is_contiguous()
        and x.nbytes == x.untyped_storage().nbytes()
        else x.clone(memory_format=torch.contiguous_format)
        for name, x in weights.items()
    }
