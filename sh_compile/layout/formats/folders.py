"""Reading, editing and replacing either kind of folder: an export or a saved model."""

import os
from pathlib import Path

from ...files import PathLike, check_is_folder, parse_json, restore_folder
from . import editable
from .manifest import MANIFEST
from .onnx_manifest import OnnxManifest
from .torch_manifest import TorchManifest


def read_manifest(folder: PathLike) -> OnnxManifest | TorchManifest:
    """Read the manifest of an export or of a saved model."""
    restore_folder(folder)
    content = parse_json(Path(folder, MANIFEST))
    is_saved = isinstance(content, dict) and content.get("format") == TorchManifest.NAME
    return (TorchManifest if is_saved else OnnxManifest).read(folder)


def record_edits(folder: PathLike) -> dict[str, str]:
    """Make the manifest describe the tokenizer and settings as they are now. Return what differed.

    The checksums of the graphs and the weights stay, so damage to those is still noticed.
    """
    manifest = read_manifest(folder)
    differences = manifest.differences(folder)
    if not differences:
        return {}
    fixed = [name for name in manifest.files if manifest.is_fixed(name)]
    others = [name for name in manifest.files | differences if name not in fixed]
    present = [name for name in others if Path(folder, name).is_file()]
    listed = manifest.listing(Path(folder), present, {*differences, *(manifest.edited or ())})
    fields = {
        "files": {name: manifest.files[name] for name in fixed} | listed.files,
        "checksums": {n: x for n, x in manifest.checksums.items() if n in fixed} | listed.checksums,
    }
    listed.model_copy(update=fields).write(Path(folder, MANIFEST))
    return differences


def check_replaceable(folder: PathLike) -> None:
    """Raise unless the folder is absent, empty, or one of ours with nothing added."""
    path = Path(folder)
    restore_folder(path)
    check_is_folder(path)
    leaves = (p for p in path.rglob("*") if not p.is_dir() or not any(p.iterdir()))
    found = {p.relative_to(path).as_posix() for p in leaves}
    ours = {MANIFEST, *read_manifest(path).files} if MANIFEST in found else set()
    if others := sorted(found - ours):
        raise ValueError(f"{path} is not overwritten: it holds other files, such as {others[0]}")


def check_keeps_edits(folder: PathLike, new: Path, source: PathLike) -> set[str]:
    """Raise if the folder ``new`` would replace an edited file of ``folder`` by another content.

    ``source`` is where the new folder's model was loaded from. Returns the files that carry the
    user's edits, for the new manifest to remember.
    """
    accepted, pending = _edits(folder)
    # A model that came from this very folder has read the accepted edits, and writes them anew.
    is_resaved = bool(accepted) and os.path.isdir(source) and os.path.samefile(source, folder)
    for name in sorted(accepted | pending):
        is_inherited = is_resaved and name not in pending and (new / name).is_file()
        if not is_inherited and not _say_the_same(Path(folder, name), new / name):
            raise ValueError(
                f"{folder} is not overwritten: its {name} has been edited, and the new folder "
                "would lose that. Write to another folder, or first move that file out"
            )
    return accepted | pending | _edits(source)[0]


def _edits(folder: PathLike) -> tuple[set[str], set[str]]:
    """Return the edited files that the manifest has recorded, and those that it has not yet."""
    if not folder or not Path(folder, MANIFEST).is_file():
        return set(), set()
    try:
        manifest = read_manifest(folder)
    except ValueError:  # a model's own folder may have a file of that name
        return set(), set()
    present = {name for name in manifest.files if Path(folder, name).is_file()}
    return present & {*(manifest.edited or ())}, present & manifest.differences(folder).keys()


def _say_the_same(old: Path, new: Path) -> bool:
    if not new.is_file():
        return False
    if editable.has_values(old.name):
        return editable.value_checksum(old) == editable.value_checksum(new)
    return editable.text_checksum(old) == editable.text_checksum(new)
