"""Writing files and folders whole or not at all, without destroying anything else; JSON files.

An output is written to a scratch path beside its target, which it then replaces by a rename. A
symbolic link is followed, and a pipe or a terminal is written to.
"""

import itertools
import json
import os
import re
import shutil
import stat
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

PathLike = str | os.PathLike[str]

OPEN_FILES = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")
LARGEST_JSON = 2**26  # bytes, of a file that is read only to tell its kind


class FileKind(NamedTuple):
    """A kind of output. It replaces an earlier file only if that is empty or of the same kind."""

    name: str  # with its article, for messages
    matches: Callable[[Path], bool]

    @classmethod
    def of_json(cls, name: str, matches: Callable[[dict[str, Any]], bool]) -> "FileKind":
        """Describe a kind of JSON object by a test of its content."""

        def is_such_json(path: Path) -> bool:
            with suppress(ValueError):
                content = parse_json(path) if path.stat().st_size <= LARGEST_JSON else None
                return isinstance(content, dict) and matches(content)
            return False

        return cls(name, is_such_json)


def _beside(path: Path, suffix: str) -> Path:
    """Return a scratch name beside the path: ``.NAME.RANDOM-PID-START_TIME.SUFFIX``."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}-{_identity(os.getpid())}.{suffix}")


def _identity(pid: int) -> str:
    """Name a process by its id and its start time, since ids are reused."""
    return f"{pid}-{int(psutil.Process(pid).create_time())}"


def _leftovers(path: Path, suffix: str) -> Iterator[Path]:
    """Yield the scratch files that killed processes have left beside a path."""
    # The names that `_beside` makes. Group 1 is the process's identity, and group 2 its id.
    form = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{8}}(?:-((\d+)-\d+))?\.{suffix}")
    for found in path.parent.glob(f".*.{suffix}"):
        if match := form.fullmatch(found.name):
            with suppress(psutil.Error):
                if match[1] and match[1] == _identity(int(match[2])):  # it is still running
                    continue
            yield found


def restore_folder(path: PathLike) -> None:
    """Put a folder back if a process that was replacing it was killed between two renames."""
    target = Path(path).resolve()
    if not target.exists():
        for previous in itertools.islice(_leftovers(target, "previous"), 1):
            previous.rename(target)


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path, and remove it afterwards."""
    restore_folder(target)
    for leftover in (*_leftovers(target, "partial"), *_leftovers(target, "previous")):
        _remove(leftover)
    scratch = _beside(target, "partial")
    try:
        yield scratch
    except Exception as error:
        # safetensors and tokenizers give the system's errors, such as a full disk, only as text.
        code = re.search(r"\(os error (\d+)\)", str(error))
        if not code:
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(target)) from error
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _settle(new: Path, old: Path) -> None:
    """Flush a new file to the disk, and give it the mode of what it replaces."""
    if new.is_file():
        with new.open("rb+") as written:
            os.fsync(written.fileno())
    if old.exists():
        shutil.copymode(old, new)


def _is_stream(path: PathLike) -> bool:
    """Return whether the path is a pipe, a character device, or an open file of this process."""
    if not os.path.exists(path):
        return False
    mode = os.stat(path).st_mode
    is_open_file = OPEN_FILES.fullmatch(os.path.abspath(path)) is not None
    return is_open_file or stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)


def check_writable(path: PathLike, kind: FileKind | None = None) -> None:
    """Raise unless a file can be written at ``path`` with no loss but of an earlier such file."""
    if _is_stream(path):
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not target.exists():
        return
    if not target.is_file():
        raise ValueError(f"cannot write {path}: it is a disk or a socket")
    if kind is not None and target.stat().st_size and not kind.matches(target):
        raise ValueError(
            f"{path} is not overwritten: it is not {kind.name}. Give another path, or delete it"
        )


def check_distinct(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Raise if an output would replace an input or another output. None and ``-`` are no files."""

    def identity(path: PathLike) -> object:
        if not os.path.exists(path):
            return os.path.realpath(path)
        status = os.stat(path)
        return status.st_dev, status.st_ino

    uses = {identity(path): "an input" for path in inputs if path and path != "-"}
    for path in (path for path in outputs if path and path != "-" and not _is_stream(path)):
        if identity(path) in uses:
            raise ValueError(f"cannot write {path}: it is also {uses[identity(path)]}")
        uses[identity(path)] = "another output"


@contextmanager
def atomic_file(path: PathLike, kind: FileKind | None = None) -> Iterator[Path]:
    """Yield a scratch path whose content ``path`` gets if the block succeeds.

    Give ``kind`` wherever the user has chosen the path.
    """
    check_writable(path, kind)
    if _is_stream(path):
        with tempfile.TemporaryDirectory() as folder, _replacing(Path(folder, "file")) as scratch:
            yield scratch
            with scratch.open("rb") as written, open(path, "ab") as stream:
                shutil.copyfileobj(written, stream)
        return
    target = Path(path).resolve()
    with _replacing(target) as scratch:
        yield scratch
        _settle(scratch, target)
        scratch.replace(target)


def check_is_folder(path: PathLike) -> None:
    """Raise if something other than a folder is at the path."""
    if os.path.exists(path) and not os.path.isdir(path):
        what = "a file" if os.path.isfile(path) else "a pipe or a device"
        raise ValueError(f"cannot write the folder {path}: it is {what}")


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield a scratch folder that replaces ``path`` if the block succeeds, and vanishes if not."""
    check_is_folder(path)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with _replacing(target) as scratch:
        scratch.mkdir()
        yield scratch
        for new in (*scratch.rglob("*"), scratch):
            _settle(new, target / new.relative_to(scratch))
        previous = _beside(target, "previous")
        try:
            if target.exists():
                target.rename(previous)
            scratch.rename(target)
        finally:
            if previous.exists() and not target.exists():
                previous.rename(target)
            _remove(previous)


def json_text(content: object) -> str:
    return json.dumps(content, indent=1) + "\n"


def write_json(path: PathLike, content: object, kind: FileKind | None = None) -> None:
    with atomic_file(path, kind) as scratch:
        scratch.write_text(json_text(content), encoding="utf-8")


def parse_json(path: PathLike) -> Any:
    """Read a JSON file, or raise a ``ValueError`` that names it."""
    try:
        return json.loads(Path(path).read_bytes())  # from bytes, json detects BOMs and UTF-16
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or not JSON: {error}") from error


def checksum(path: PathLike) -> int:
    """Return the CRC-32 of a file's bytes."""
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total
