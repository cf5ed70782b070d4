"""``sh_compile.onnx``: a folder whose ``manifest.json`` has all that a host needs to drive it."""

from __future__ import annotations

import warnings
import zlib
from pathlib import Path
from typing import Any

from pydantic import Field

from ...files import PathLike, checksum, parse_json, restore_folder
from ...report import Limit, Report, SiteReport
from ..behaviour import Behaviour
from ..state import Layout
from . import JsonFormat, Schema, added
from .layout import StoredLayout

MANIFEST = "manifest.json"
SIGNATURES = "signatures.bin"  # with recall: uint8 [vocabulary, bytes]
HELD = "held"  # an optional input of the eviction graphs


class Port(Schema):
    name: str
    dtype: str
    shape: list[int | str]


class StepGraph(Schema):
    file: str
    inputs: list[Port]
    outputs: list[Port]
    in_place: list[str]  # the state whose input and output are proved safe to share a buffer
    max_tokens: int


class EvictionGraphs(Schema):
    group: int
    first: str
    later: str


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

    def load(self) -> Report:
        sites = tuple(SiteReport(**dict(site)) for site in self.sites)
        limit = self.limit and Limit(**dict(self.limit))
        fields: dict[str, Any] = dict(self) | {"sites": sites, "limit": limit}
        return Report(**fields)


class Manifest(JsonFormat):
    NAME, VERSION = "sh_compile.onnx", 2

    model: str  # the fingerprint of the weights
    behaviour: Behaviour | None = added()
    source: str  # the hub id or folder that they came from, if known
    dtype: str
    layout: StoredLayout
    step: StepGraph
    evictions: list[EvictionGraphs]
    report: StoredReport
    files: dict[str, int]  # name -> bytes
    checksums: dict[str, int] = Field(default={})  # CRC-32; of text, without carriage returns
    message_ends: tuple[int, ...] | None = added()  # with recall

    @property
    def version(self) -> int:
        return 1 if self.layout.recall is None else 2

    @classmethod
    def read(cls, folder: PathLike) -> Manifest:
        restore_folder(folder)
        return cls.read_file(Path(folder, MANIFEST))

    @classmethod
    def of(
        cls, model: str, behaviour: Behaviour | None, source: str, layout: Layout, step: StepGraph,
        evictions: list[EvictionGraphs], report: Report, message_ends: tuple[int, ...] | None,
    ) -> Manifest:  # fmt: skip
        return cls(
            model=model, behaviour=behaviour, source=source, dtype=layout.dtype,
            layout=StoredLayout.of(layout), step=step, evictions=evictions,
            report=StoredReport.model_validate(report.to_dict()), files={},
            message_ends=message_ends,
        )  # fmt: skip

    def complete(self, folder: Path) -> None:
        """Write it into a folder that has all its other files."""
        found = {p.relative_to(folder).as_posix(): p for p in sorted(folder.rglob("*"))}
        paths = {name: p for name, p in found.items() if p.is_file() and name != MANIFEST}
        files = {name: p.stat().st_size for name, p in paths.items()}
        checksums = {name: _checksum(p) for name, p in paths.items()}
        self.model_copy(update={"files": files, "checksums": checksums}).write(folder / MANIFEST)

    def check_files(self, folder: PathLike) -> None:
        for name, size in self.files.items():
            path = Path(folder, name)
            if not path.is_file():
                raise ValueError(f"{path} is missing")
            if _is_fixed(name) and (found := path.stat().st_size) != size:
                raise ValueError(
                    f"{path} is truncated or changed: it has {found} bytes, not {size}"
                )
            if name.endswith(".json") and not isinstance(parse_json(path), dict):
                raise ValueError(f"{path} is damaged: it holds no JSON object")
            if name not in self.checksums or _checksum(path) == self.checksums[name]:
                continue
            if _is_fixed(name):
                raise ValueError(f"{path} is damaged, or from another export: its checksum differs")
            warnings.warn(
                f"{path} is not as it was exported. Unless you have edited it, it is damaged.",
                stacklevel=2,
            )


def _is_fixed(name: str) -> bool:
    """Users may edit the settings, and git may change their line ends."""
    return ".onnx" in name or name == SIGNATURES


def _checksum(path: Path) -> int:
    if _is_fixed(path.name):
        return checksum(path)
    return zlib.crc32(path.read_bytes().replace(b"\r\n", b"\n"))


def check_replaceable(folder: PathLike) -> None:
    """Raise unless the folder is absent, empty, or an earlier export with nothing added."""
    restore_folder(path := Path(folder))
    if path.exists() and not path.is_dir():
        raise ValueError(f"cannot export to {path}: it is a file")
    leaves = (p for p in path.rglob("*") if not p.is_dir() or not any(p.iterdir()))
    found = {p.relative_to(path).as_posix() for p in leaves}
    ours = {MANIFEST, *Manifest.read(path).files} if MANIFEST in found else set()
    if others := sorted(found - ours):
        raise ValueError(f"{path} is not overwritten: it holds other files, such as {others[0]}")
