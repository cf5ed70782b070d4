"""Writing weights as a safetensors file."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    """Write the tensors to ``path``, with the file mode that any new file would get."""
    path.touch()
    mode = path.stat().st_mode  # the library's own file would be private
    safetensors.torch.save_file(_apart(weights), path)
    path.chmod(mode)


def _apart(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors that safetensors would reject: views, and those that share memory."""
    owners = {x.untyped_storage().data_ptr(): name for name, x in weights.items()}
    separate = {}
    for name, x in weights.items():
        fills_storage = x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()
        if fills_storage and name in owners.values():
            separate[name] = x
        else:
            separate[name] = x.clone(memory_format=torch.contiguous_format)
    return separate
