"""MODEL as a saved or an exported folder. No torch."""

import os
from argparse import Namespace

from ..files import restore_folder
from ..layout.formats.folders import read_manifest
from ..layout.formats.onnx_manifest import OnnxManifest
from ..layout.formats.torch_manifest import TorchManifest

SETTINGS = ("budget", "policy", "kv_bits", "backend", "chunk", "recall", "weight_bits")


def is_ours(name: str) -> bool:
    restore_folder(name)
    return any(os.path.isfile(os.path.join(name, file)) for file in ("manifest.json", "model.onnx"))


def checked_manifest(args: Namespace) -> OnnxManifest | TorchManifest:
    """Raise if an argument would change what the folder has fixed."""
    manifest = read_manifest(args.model)
    allowed = {"recall"} if manifest.layout.recall else set()
    allowed |= {"backend" if isinstance(manifest, TorchManifest) else "modified"}
    for name in (*SETTINGS, "dtype", "tensor_parallel", "modified"):
        if getattr(args, name, None) not in (None, False) and name not in allowed:
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} does not apply to {args.model}: its settings are fixed")
    return manifest
