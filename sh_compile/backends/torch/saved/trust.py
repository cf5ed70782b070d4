"""Which native code this user has built, and may therefore run without being asked.

*Native code* is the compiled libraries in a saved model's folder. Saving leaves an empty file in
the user's own cache directory, named for the SHA-256 of that code and of all that decides how it is
called. A folder from someone else cannot bring this file along, and the name still matches when the
folder is moved.
"""

import hashlib
import os
import stat
from pathlib import Path

from ....layout.formats.torch_manifest import GRAPHS, NATIVE, WEIGHTS, TorchManifest


def record_as_built(folder: Path, manifest: TorchManifest) -> None:
    """Note that this user has compiled the folder's libraries. Raises ``OSError`` if it cannot."""
    records = _records()
    records.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(records):
        raise PermissionError(f"{records} belongs to someone else, or others may write to it")
    (records / _digest(folder, manifest)).touch(mode=0o600)


def was_built_by_user(folder: Path, manifest: TorchManifest) -> bool:
    """Return whether this user has compiled exactly the libraries that the folder now holds."""
    try:
        records = _records()
        return _is_private(records) and _is_private(records / _digest(folder, manifest))
    except OSError:
        return False


def _records() -> Path:
    """Return the directory of the records. Inductor's own cache is in /tmp, and will not do."""
    for cache in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(cache):
            return Path(cache, "sh_compile", "built")
    raise FileNotFoundError("the user has no home directory")


def _is_private(path: Path) -> bool:
    """Return whether only this user can have made the path, and can write to it."""
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        return False
    if not hasattr(os, "geteuid"):  # on Windows a profile is private, and modes say nothing
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(folder: Path, manifest: TorchManifest) -> str:
    """Hash the libraries, the graphs, the cache layout and the header of the weights' file.

    Native code checks no sizes, so whatever decides the shapes of its inputs counts too.
    """
    digest = hashlib.sha256(manifest.model_dump_json(include={"native", "layout"}).encode())
    for path in (folder / GRAPHS, *sorted((folder / NATIVE).iterdir())):
        if not path.is_file():
            raise IsADirectoryError(path)
        with path.open("rb") as file:
            digest.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    with (folder / WEIGHTS).open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        digest.update(file.read(min(header_size, (folder / WEIGHTS).stat().st_size)))
    return digest.hexdigest()
