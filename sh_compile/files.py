"""Atomic writes, and JSON files."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{suffix}")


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
    target = Path(path).resolve()
    scratch = _beside(target, "partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield a scratch folder that replaces ``path`` if the block succeeds, and vanishes if not."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch, previous = _beside(target, "partial"), _beside(target, "previous")
    scratch.mkdir()
    try:
        yield scratch
        if target.exists():
            target.rename(previous)
        scratch.rename(target)
    finally:
        if previous.exists() and not target.exists():
            previous.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)


def write_json(path: PathLike, content: object) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def parse_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_bytes())  # from bytes, json detects BOMs and UTF-16
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ValueError(f"{path} is truncated or not JSON: {error}") from error


def checksum(path: PathLike) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total
