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
from ..frontend.hf.encoder import Encoder, Inputs
from ..frontend.hf.multimodal import MultimodalEncoder
from ..frontend.hf.seq2seq import Seq2SeqEncoder
from ..layout.formats.manifest import ENCODER_WEIGHTS, Manifest
from ..verify import verify_numerics
from .bundle import Bundle
from .weights import save_weights

Store = Callable[[Path, Encoder, list[Inputs]], dict[str, Any]]  # gives fields of the manifest

NO_EXAMPLE = "its inputs are not known. Give example=, with what its processor returns"


def store_encoder(folder: Path, source: Bundle, store: Store) -> dict[str, Any]:
    """Towers that cannot be stored are left out with a warning, unless an example asks for them."""
    if (encoder := source.encoder) is None:
        return {}
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch, quietly():
            examples = [source.example] if source.example else list(encoder.examples())
            if not examples:
                raise ValueError(NO_EXAMPLE)
            fields = {"front": encoder.class_name} | store(Path(scratch), encoder, examples)
            for path in Path(scratch).iterdir():
                shutil.move(path, folder)
        return fields
    except (MemoryError, OSError):
        raise
    except Exception as error:
        reason = first_line(error).removeprefix("ValueError: ")
        if not (source.example or isinstance(encoder, Seq2SeqEncoder)):
            warnings.warn(f"the folder will take text alone: {reason}", stacklevel=2)
            return {}
        if isinstance(error, ImportError):
            raise
        raise UnsupportedModelError(source.report.model, encoder.NAME, reason) from error


def write_encoder(folder: Path, encoder: Encoder, with_submodules: bool) -> Encoder:
    """Write its weights, and return it as it is read back."""
    untied = {
        (x.data_ptr(), x.shape): (name, x) for name, x in encoder.weights(with_submodules).items()
    }
    save_weights(dict(untied.values()), folder / ENCODER_WEIGHTS)
    model = encoder.model
    return _read(type(encoder), folder, encoder.class_name, model.config, model.dtype, model.device)


def read_encoder(
    folder: Path, contents: Manifest, config: Any, dtype: torch.dtype, device: torch.device
) -> Encoder | None:
    kind = Seq2SeqEncoder if contents.load_optional_io().sources else MultimodalEncoder
    return _read(kind, folder, contents.front, config, dtype, device) if contents.front else None


def verify_encoder(copy: Encoder, encoder: Encoder, examples: list[Inputs]) -> None:
    for example in examples:
        given = tree_map_only(torch.Tensor, lambda x: x.to(encoder.model.device), example)
        for ours, expected in zip(copy.results(given), encoder.results(given), strict=True):
            rows = ours.flatten(0, -2), expected.flatten(0, -2)
            if ours.shape != expected.shape or verify_numerics(*rows, encoder.model.dtype):
                raise ValueError(f"the stored {encoder.NAME} would give other results")


def _read(
    kind: type[Encoder],
    folder: Path,
    class_name: str,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
) -> Encoder:
    weights = safetensors.torch.load_file(folder / ENCODER_WEIGHTS, str(device))
    return kind.rebuilt(class_name, config, weights, dtype, device)
