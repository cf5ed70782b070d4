"""A model's towers or its encoder in a folder of either kind."""

import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.utils._pytree import tree_map_only

from ..errors import UnsupportedModelError, first_line
from ..frontend.decoder import quietly
from ..frontend.hf.encoder import Encoder
from ..frontend.hf.front import Front, Inputs
from ..frontend.hf.towers import Towers
from ..layout.formats.contents import FRONT, Contents
from ..verify import verify_numerics
from .source import Source
from .weights import save_weights

Store = Callable[[Path, Front, list[Inputs]], dict[str, Any]]  # gives fields of the manifest

NO_EXAMPLE = "its inputs are not known. Give example=, with what its processor returns"


def store_front(folder: Path, source: Source, store: Store) -> dict[str, Any]:
    """Towers that cannot be stored are left out with a warning, unless an example asks for them."""
    if (front := source.front) is None:
        return {}
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch, quietly():
            examples = [source.example] if source.example else list(front.examples())
            if not examples:
                raise ValueError(NO_EXAMPLE)
            fields = {"front": front.class_name} | store(Path(scratch), front, examples)
            for path in Path(scratch).iterdir():
                shutil.move(path, folder)
        return fields
    except (MemoryError, OSError):
        raise
    except Exception as error:
        reason = first_line(error).removeprefix("ValueError: ")
        if not (source.example or isinstance(front, Encoder)):
            warnings.warn(f"the folder will take text alone: {reason}", stacklevel=2)
            return {}
        if isinstance(error, ImportError):
            raise
        raise UnsupportedModelError(source.report.model, front.NAME, reason) from error


def write_front(folder: Path, front: Front, with_parts: bool) -> Front:
    """Write its weights, and return it as it is read back."""
    untied = {(x.data_ptr(), x.shape): (name, x) for name, x in front.weights(with_parts).items()}
    save_weights(dict(untied.values()), folder / FRONT)
    model = front.model
    return _read(type(front), folder, front.class_name, model.config, model.dtype, model.device)


def read_front(
    folder: Path, contents: Contents, config: Any, dtype: torch.dtype, device: torch.device
) -> Front | None:
    kind = Encoder if contents.load_ports().sources else Towers
    return _read(kind, folder, contents.front, config, dtype, device) if contents.front else None


def verify_front(copy: Front, front: Front, examples: list[Inputs]) -> None:
    for example in examples:
        given = tree_map_only(torch.Tensor, lambda x: x.to(front.model.device), example)
        for ours, expected in zip(copy.results(given), front.results(given), strict=True):
            rows = ours.flatten(0, -2), expected.flatten(0, -2)
            if ours.shape != expected.shape or verify_numerics(*rows, front.model.dtype):
                raise ValueError(f"the stored {front.NAME} would give other results")


def _read(
    kind: type[Front], folder: Path, class_name: str, config: Any, dtype: torch.dtype,
    device: torch.device,
) -> Front:  # fmt: skip
    weights = safetensors.torch.load_file(folder / FRONT, str(device))
    return kind.rebuilt(class_name, config, weights, dtype, device)
