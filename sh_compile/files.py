"""Atomic writes, and JSON files."""

import itertools
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

PathLike = str | os.PathLike[str]


def _beside(path: Path, suffix: str) -> Path:
    """A name that says which process it belongs to."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}-{_identity(os.getpid())}.{suffix}")


def _identity(pid: int) -> str:
    return f"{pid}-{int(psutil.Process(pid).create_time())}"


def _leftovers(path: Path, suffix: str) -> Iterator[Path]:
    """What processes that were killed have left beside a path."""
    form = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{8}}(?:-((\d+)-\d+))?\.{suffix}")
    for found in path.parent.glob(f".*.{suffix}"):
        if match := form.fullmatch(found.name):
            with suppress(psutil.Error):
                if match[1] and match[1] == _identity(int(match[2])):
                    continue
            yield found


def restore_folder(path: PathLike) -> None:
    """Put a folder back if a process that was replacing it was killed between two renames."""
    if not (target := Path(path).resolve()).exists():
        for previous in itertools.islice(_leftovers(target, "previous"), 1):
            previous.rename(target)


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path, and remove it afterwards."""
    restore_folder(target)
    for leftover in (*_leftovers(target, "partial"), *_leftovers(target, "previous")):
        _remove(leftover)
    try:
        yield (scratch := _beside(target, "partial"))
    except Exception as error:
        # safetensors and tokenizers give the system's errors, such as a full disk, only as text.
        if not (code := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(target)) from error
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _settle(new: Path, old: Path) -> None:
    """Have it on the disk, with the mode of what it replaces."""
    if new.is_file():
        with new.open("rb+") as written:
            os.fsync(written.fileno())
    if old.exists():
        shutil.copymode(old, new)


def check_writable(path: PathLike) -> None:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` if the block succeeds, and vanishes if not."""
    check_writable(path)
    with _replacing(target := Path(path).resolve()) as scratch:
        yield scratch
        _settle(scratch, target)
        scratch.replace(target)


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield a scratch folder that replaces ``path`` if the block succeeds, and vanishes if not."""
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


def write_json(path: PathLike, content: object) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(json_text(content), encoding="utf-8")


def parse_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_bytes())  # from bytes, json detects BOMs and UTF-16
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or not JSON: {error}") from error


def checksum(path: PathLike) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total
