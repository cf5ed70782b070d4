"""What the ``manifest.json`` of any folder has: the model, its state, and the other files."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field

from ...files import PathLike, checksum, parse_json, restore_folder
from ...report import Limit, Report, SiteReport
from ..fingerprint import LogitFingerprint
from ..signature import OptionalIO
from . import JsonFormat, Schema, added
from .layout import StoredLayout

MANIFEST = "manifest.json"
SIMHASHES = "signatures.bin"  # with recall: uint8 [vocabulary, bytes]
ENCODER_WEIGHTS = (
    "front.safetensors"  # the weights that the model's own code reads, before its decoder
)


class StoredLimit(Schema):
    tokens: int
    reason: str


class StoredSite(Schema):
    module: str
    heads: int
    kv_heads: int
    mask: str
    slots: tuple[int, ...]
    notes: tuple[str, ...]
    lowering: str | None = added()


class StoredReport(Schema):
    """Its names are those of ``Report``, which are public and cannot change either."""

    model: str
    policy: str
    chunk: int
    kv_bits: int | None
    sites: tuple[StoredSite, ...]
    cache_bytes: int
    full_cache_bytes: int
    compared_at: int
    vocab_size: int
    context_length: int | None
    limit: StoredLimit | None
    notes: tuple[str, ...]
    weight_bits: int | None = added()

    def load(self) -> Report:
        sites = tuple(SiteReport(**dict(site)) for site in self.sites)
        limit = self.limit and Limit(**dict(self.limit))
        fields: dict[str, Any] = dict(self) | {"sites": sites, "limit": limit}
        return Report(**fields)


class StoredOptionalIO(Schema):
    width: int
    axes: int
    hidden: int
    sources: tuple[tuple[int, int], ...]


class Manifest(JsonFormat):
    ADVICE: ClassVar[str] = ""  # on a file that has been changed

    model: str  # the fingerprint of the weights
    behaviour: LogitFingerprint | None = added()
    source: str  # the hub id or folder that they came from, if known
    dtype: str
    layout: StoredLayout
    report: StoredReport
    files: dict[str, int]  # name -> bytes
    checksums: dict[str, int] = Field(default={})  # CRC-32; of text, without carriage returns
    message_ends: tuple[int, ...] | None = added()  # with recall
    ports: StoredOptionalIO | None = added()
    front: str | None = added()  # the class in transformers whose towers or encoder it holds

    @staticmethod
    def is_fixed(name: str) -> bool:
        """Users may edit the other files, and git may change their line ends."""
        return name in (SIMHASHES, ENCODER_WEIGHTS)

    def load_optional_io(self) -> OptionalIO:
        return OptionalIO(**dict(self.ports or {}))

    @classmethod
    def read(cls, folder: PathLike) -> Self:
        restore_folder(folder)
        return cls.read_file(Path(folder, MANIFEST))

    def complete(self, folder: Path) -> None:
        """Write it into a folder that has all its other files."""
        found = {p.relative_to(folder).as_posix(): p for p in sorted(folder.rglob("*"))}
        paths = {name: p for name, p in found.items() if p.is_file() and name != MANIFEST}
        files = {name: p.stat().st_size for name, p in paths.items()}
        checksums = {name: self._checksum(folder, name) for name in paths}
        self.model_copy(update={"files": files, "checksums": checksums}).write(folder / MANIFEST)

    def check_files(self, folder: PathLike, skip: Callable[[str], bool] = lambda _: False) -> None:
        for name, size in ((name, size) for name, size in self.files.items() if not skip(name)):
            path = Path(folder, name)
            if not path.is_file():
                raise ValueError(f"{path} is missing")
            if self.is_fixed(name) and (found := path.stat().st_size) != size:
                raise ValueError(
                    f"{path} is truncated or changed: it has {found} bytes, not {size}{self.ADVICE}"
                )
            if name in self.checksums and self._checksum(folder, name) == self.checksums[name]:
                continue
            if name.endswith(".json") and not isinstance(parse_json(path), dict):
                raise ValueError(f"{path} is damaged: it holds no JSON object")
            if name in self.checksums and self.is_fixed(name):
                raise ValueError(
                    f"{path} is damaged, or from another folder: its checksum differs{self.ADVICE}"
                )
            if name in self.checksums:
                warnings.warn(
                    f"{path} is not as it was written. Unless you have edited it, it is damaged.",
                    stacklevel=2,
                )

    def _checksum(self, folder: PathLike, name: str) -> int:
        if self.is_fixed(name) and not name.endswith(".json"):
            return checksum(Path(folder, name))
        return zlib.crc32(Path(folder, name).read_bytes().replace(b"\r\n", b"\n"))
