"""Either kind of folder: an export or a saved model."""

from pathlib import Path

from ...files import PathLike, parse_json, restore_folder
from .manifest import MANIFEST
from .onnx_manifest import OnnxManifest
from .torch_manifest import TorchManifest


def read_manifest(folder: PathLike) -> OnnxManifest | TorchManifest:
    restore_folder(folder)
    content = parse_json(Path(folder, MANIFEST))
    is_saved = isinstance(content, dict) and content.get("format") == TorchManifest.NAME
    return (TorchManifest if is_saved else OnnxManifest).read(folder)


def check_replaceable(folder: PathLike) -> None:
    """Raise unless the folder is absent, empty, or one of ours with nothing added."""
    restore_folder(path := Path(folder))
    if path.exists() and not path.is_dir():
        raise ValueError(f"cannot write the folder {path}: it is a file")
    leaves = (p for p in path.rglob("*") if not p.is_dir() or not any(p.iterdir()))
    found = {p.relative_to(path).as_posix() for p in leaves}
    ours = {MANIFEST, *read_manifest(path).files} if MANIFEST in found else set()
    if others := sorted(found - ours):
        raise ValueError(f"{path} is not overwritten: it holds other files, such as {others[0]}")
