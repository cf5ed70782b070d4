"""Storing a model's vision, audio or text encoder in the folder of an export or a saved model."""

import re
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
from ..files import parse_json
from ..frontend.hf.encoder import Encoder, Inputs
from ..frontend.hf.multimodal import MultimodalEncoder
from ..frontend.hf.seq2seq import Seq2SeqEncoder
from ..frontend.patches import quietly
from ..layout.formats.manifest import ENCODER_WEIGHTS, Manifest
from ..verify import verify_numerics
from .bundle import Bundle
from .weights import save_weights

Store = Callable[[Path, Encoder, list[Inputs]], dict[str, Any]]  # gives fields of the manifest

NO_EXAMPLE = "its inputs are not known. Give example=, with what its processor returns"


def store_encoder(folder: Path, bundle: Bundle, store: Store) -> dict[str, Any]:
    """Write the model's encoder with ``store``, and return the manifest's fields for it.

    A vision or audio encoder that cannot be stored is left out with a warning, unless the user gave
    an example of its inputs. The folder then refuses images and audio.
    """
    if (encoder := bundle.encoder) is None:
        return {}
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch, quietly():
            examples = [bundle.example] if bundle.example else list(encoder.examples())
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
        if not (bundle.example or isinstance(encoder, Seq2SeqEncoder)):
            warnings.warn(f"the folder will take text alone: {reason}", stacklevel=2)
            return {}
        if isinstance(error, ImportError):
            raise
        raise UnsupportedModelError(bundle.report.model, encoder.NAME, reason) from error


def write_encoder(folder: Path, encoder: Encoder, with_submodules: bool) -> Encoder:
    """Write the encoder's weights, and return the encoder that is rebuilt from that file."""
    untied = {
        (x.data_ptr(), x.shape): (name, x) for name, x in encoder.weights(with_submodules).items()
    }
    save_weights(dict(untied.values()), folder / ENCODER_WEIGHTS)
    model = encoder.model
    weights = safetensors.torch.load_file(folder / ENCODER_WEIGHTS, str(model.device))
    return encoder.rebuilt(encoder.class_name, model.config, weights, model.dtype, model.device)


def read_encoder(
    folder: Path, manifest: Manifest, config: Any, dtype: torch.dtype, device: torch.device
) -> Encoder | None:
    """Rebuild the encoder that a folder holds, or return None if it holds none."""
    if not manifest.front:
        return None
    _check_names_no_code(parse_json(folder / "config.json"), folder / "config.json")
    kind = Seq2SeqEncoder if manifest.load_optional_io().sources else MultimodalEncoder
    weights = safetensors.torch.load_file(folder / ENCODER_WEIGHTS, str(device))
    return kind.rebuilt(manifest.front, config, weights, dtype, device)


def verify_encoder(copy: Encoder, encoder: Encoder, examples: list[Inputs]) -> None:
    """Raise unless the stored ``copy`` gives the results of ``encoder`` on each example."""
    for example in examples:
        given = tree_map_only(torch.Tensor, lambda x: x.to(encoder.model.device), example)
        for ours, expected in zip(copy.results(given), encoder.results(given), strict=True):
            # `verify_numerics` returns a description of the difference, if there is one.
            if ours.shape != expected.shape or verify_numerics(
                ours.flatten(0, -2), expected.flatten(0, -2), encoder.model.dtype
            ):
                raise ValueError(f"the stored {encoder.NAME} would give other results")


def _check_names_no_code(settings: object, path: Path, is_choice: bool = False) -> None:
    """Raise if a config's ``*_implementation`` setting, at any depth, is more than a plain word.

    transformers would download and run a kernel that is named as ``OWNER/REPOSITORY``.
    ``is_choice`` is true within such a setting.
    """
    if isinstance(settings, dict):
        for name, value in settings.items():
            _check_names_no_code(value, path, is_choice or "_implementation" in name)
    elif isinstance(settings, list):
        for value in settings:
            _check_names_no_code(value, path, is_choice)
    elif is_choice and isinstance(settings, str) and not re.fullmatch(r"\w*", settings):
        raise ValueError(f"{path} asks for the code of {settings}, and a folder may hold only data")
