"""How a model is to be opened, and which of those options a saved or exported folder allows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..files import restore_folder
from ..layout.formats.folders import read_manifest
from ..layout.formats.manifest import MANIFEST
from ..layout.formats.onnx_manifest import OnnxManifest
from ..layout.formats.torch_manifest import TorchManifest

# The arguments of `transform` that a caller may give for a model that is not compiled yet.
COMPILE_OPTIONS = "budget", "policy", "kv_bits", "backend", "chunk", "recall", "weight_bits"


@dataclass(frozen=True)
class LoadOptions:
    """Where a model runs and what is trusted. An option that is None has not been given."""

    device: str = "cpu"
    dtype: str | None = None  # in which an original model is loaded; float32 by default
    threads: int | None = None  # of ONNX Runtime
    modified: bool = False  # accept an export whose graphs have been changed
    trust_remote_code: bool = False  # run a hub model's own Python code
    trust_native: bool = False  # run a saved folder's libraries, whoever has built them
    tensor_parallel: bool = False  # shard over torch.distributed's default process group
    compile_options: Mapping[str, Any] = field(default_factory=dict)  # those that were given


def is_compiled_folder(name: str) -> bool:
    """Whether ``name`` is a saved or exported folder, and not an original model."""
    restore_folder(name)
    return any(os.path.isfile(os.path.join(name, file)) for file in (MANIFEST, "model.onnx"))


def checked_manifest(folder: str, options: LoadOptions) -> OnnxManifest | TorchManifest:
    """Read a compiled folder's manifest. Raise if an option would change what it has fixed."""
    manifest = read_manifest(folder)
    given = dict(options.compile_options)  # whatever is left in it at the end is refused
    if given.get("recall") == (manifest.layout.recall is not None):
        del given["recall"]
    if isinstance(manifest, TorchManifest):
        given.pop("backend", None)
        if options.modified:
            given["modified"] = True
    if options.dtype is not None:
        given["dtype"] = options.dtype
    if options.tensor_parallel:
        given["tensor_parallel"] = True
    if given:
        name, value = next(iter(given.items()))
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        raise ValueError(f"{name} ({flag}) does not apply to {folder}: its settings are fixed")
    return manifest
