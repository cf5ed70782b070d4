"""Weights read from a safetensors checkpoint a part at a time, for a model on the meta device."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ...errors import first_line
from ...files import parse_json
from ...passes import Cut, read_from_memory
from .. import patches
from ..decoder import weight_sharing_copy


def without_weights(build: Callable[[], PreTrainedModel]) -> PreTrainedModel:
    """Build a model with its parameters on the meta device, and its buffers computed as usual."""
    with patches.parameters_on_meta(), torch.device("cpu"):
        return build()


class Checkpoint:
    """Lets a model on the meta device be captured, and loads only the parts that a rank needs.

    ``model`` is a copy whose matrices are stand-ins that take no memory, and ``read`` gives their
    values. The stand-ins hold NaN, so a weight that is used without being read cannot go unnoticed.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        if not isinstance(model, PreTrainedModel) or not model.name_or_path:
            raise ValueError(
                "a model on the meta device must be a transformers model whose config came from a "
                "folder or the hub, where its safetensors checkpoint is"
            )
        if getattr(model.config, "quantization_config", None):
            raise ValueError(f"{model.name_or_path} is quantized, and cannot be read in parts")
        self.name = model.name_or_path
        self.device = device
        self.model: Any = weight_sharing_copy(model)
        self.loaders = _loaders(model, _files(model))
        self.names: dict[int, str] = {}  # each stand-in's name in the checkpoint, by its address
        self.loaded: dict[str, Tensor] = {}
        twin = without_weights(lambda: type(model)(copy.deepcopy(model.config)))
        self._replace_meta_tensors(twin)

    def read(self, weight: Tensor, cut: Cut | None) -> Tensor:
        """Return the real values of a stand-in, or of the part of it that ``cut`` takes."""
        if (name := self.names.get(weight.data_ptr())) is None:
            return read_from_memory(weight, cut)
        if cut is not None:
            return cut(self._open(name, weight)).to(self.device, weight.dtype, copy=True)
        if name not in self.loaded:  # tied weights stay one
            self.loaded[name] = self._open(name, weight).to(self.device, weight.dtype, copy=True)
        return self.loaded[name]

    def _open(self, name: str, like: Tensor) -> Tensor:
        try:
            tensor = self.loaders[name]()
        except Exception as error:
            raise ValueError(f"cannot read {name} of {self.name}: {first_line(error)}") from error
        if tensor.shape != like.shape:
            raise ValueError(
                f"{name} of {self.name} is {list(tensor.shape)}, not {list(like.shape)}"
            )
        return tensor

    def _replace_meta_tensors(self, twin: nn.Module) -> None:
        """Give the model stand-ins for its matrices, and real values for its other tensors.

        ``twin`` is the model built anew, whose computed buffers are real.
        """
        stored = self.model.state_dict().keys()
        aliases = dict[Tensor, list[str]]()
        for named in (self.model.named_parameters, self.model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                aliases.setdefault(tensor, []).append(name)
        for old, names in aliases.items():
            key = next((name for name in names if name in self.loaders), None)
            is_parameter = isinstance(old, nn.Parameter)
            if key is None and (is_parameter or (names[0] in stored and old.is_meta)):
                raise ValueError(
                    f"cannot load the model {self.name}: its checkpoint lacks {names[0]}"
                )
            if key is None:  # a table that the model computes, such as RoPE's
                new = (twin.get_buffer(names[0]) if old.is_meta else old).to(self.device, copy=True)
            elif is_parameter and old.ndim > 1:
                nan = torch.full((), torch.nan, dtype=old.dtype, device=self.device)
                new = nan.expand(old.shape)
                self.names[new.data_ptr()] = key
            else:
                new = self._open(key, old).to(self.device, old.dtype, copy=True)
            new = nn.Parameter(new, requires_grad=False) if is_parameter else new
            for owner, _, attribute in (name.rpartition(".") for name in names):
                setattr(self.model.get_submodule(owner), attribute, new)


def _files(model: PreTrainedModel) -> list[Path]:
    name = model.name_or_path
    revision = getattr(model.config, "_commit_hash", None)
    fetch = functools.partial(cached_file, name, revision=revision)
    try:
        if index := fetch(SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False):
            return [Path(fetch(file)) for file in set(parse_json(index)["weight_map"].values())]
        return [Path(fetch(SAFE_WEIGHTS_NAME))]
    except (OSError, TypeError) as error:
        raise ValueError(
            f"{name} has no whole safetensors checkpoint: {first_line(error)}"
        ) from error


def _mapped(path: Path, key: str) -> Tensor:
    """Return a view of a tensor in the file. Only the pages that are touched are read."""
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _loaders(model: PreTrainedModel, files: list[Path]) -> dict[str, Callable[[], Tensor]]:
    """Return a loader for each of the model's tensors, renamed as transformers does it."""
    homes: dict[str, Path] = {}
    for path in files:
        try:
            with safetensors.safe_open(path, "pt") as file:
                homes |= dict.fromkeys(file.keys(), path)
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path} is missing or truncated: {error}") from error
    mapping = get_model_conversion_mapping(model)
    own = model.state_dict()
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    renamings = [entry for entry in mapping if not isinstance(entry, WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    sources: dict[str, list[tuple[str, str]]] = {}  # see `converted`

    def converted(first: str, name: str) -> Tensor:
        """Load a weight that is stored in another layout, such as a tensor for each expert.

        One conversion may give several weights, of which ``name`` is wanted. ``sources`` has, under
        the name of the ``first``, the checkpoint's keys that go into it, each with the pattern that
        it matched.
        """
        _, first_pattern = sources[first][0]
        converter = copy.deepcopy(by_pattern[first_pattern])
        for key, pattern in sources[first]:
            converter.add_tensor(first, key, pattern, functools.partial(_mapped, homes[key], key))
        result = converter.convert(first, model=model, config=model.config)[name]
        return result[0] if isinstance(result, list) else result

    loaders: dict[str, Callable[[], Tensor]] = {}
    for key in sorted(homes, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name = key
            pattern = None
        if pattern is None:
            loaders[name] = functools.partial(_mapped, homes[key], key)
            continue
        sources.setdefault(name, []).append((key, pattern))
        targets = by_pattern[pattern].target_patterns
        for result in (name.replace(targets[0], target) for target in targets):
            loaders[result] = functools.partial(converted, name, result)
    return loaders
