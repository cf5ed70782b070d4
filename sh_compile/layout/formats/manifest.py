"""``sh_compile.onnx``: a folder whose ``manifest.json`` has all that a host needs to drive it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import Field

from ...files import PathLike, checksum, parse_json, write_json
from ...report import Limit, Report, SiteReport
from ..state import Layout
from . import Format, Schema, added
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


class Manifest(Format):
    NAME, VERSION = "sh_compile.onnx", 2

    model: str  # the fingerprint of the weights
    source: str  # the hub id or folder that they came from, if known
    dtype: str
    layout: StoredLayout
    step: StepGraph
    evictions: list[EvictionGraphs]
    report: StoredReport
    files: dict[str, int]  # name -> bytes
    checksums: dict[str, int] = Field({})  # CRC-32, of the graphs, weights and signatures
    message_ends: tuple[int, ...] | None = added()  # with recall

    @property
    def version(self) -> int:
        return 1 if self.layout.recall is None else 2

    @classmethod
    def read(cls, folder: PathLike) -> Manifest:
        path = Path(folder, MANIFEST)
        return cls.parse(parse_json(path), path)

    @classmethod
    def write(
        cls, folder: Path, model: str, source: str, layout: Layout, step: StepGraph,
        evictions: list[EvictionGraphs], report: Report, message_ends: tuple[int, ...] | None,
    ) -> None:  # fmt: skip
        """Describe a folder that has all its other files."""
        paths = sorted(p for p in folder.rglob("*") if p.is_file())
        manifest = cls(
            model=model, source=source, dtype=layout.dtype, layout=StoredLayout.of(layout),
            step=step, evictions=evictions, report=StoredReport.model_validate(report.to_dict()),
            files={p.relative_to(folder).as_posix(): p.stat().st_size for p in paths},
            checksums={p.name: checksum(p) for p in paths if _is_fixed(p.name)},
            message_ends=message_ends,
        )  # fmt: skip
        write_json(folder / MANIFEST, manifest.dump())

    def check_files(self, folder: PathLike) -> None:
        for name, size in self.files.items():
            path = Path(folder, name)
            if not path.is_file():
                raise ValueError(f"{path} is missing")
            if _is_fixed(name) and (found := path.stat().st_size) != size:
                raise ValueError(
                    f"{path} is truncated or changed: it has {found} bytes, not {size}"
                )
            if name in self.checksums and checksum(path) != self.checksums[name]:
                raise ValueError(f"{path} is damaged, or from another export: its checksum differs")
            if name.endswith(".json"):
                parse_json(path)


def _is_fixed(name: str) -> bool:
    """Users may edit the settings, and git may change their line ends."""
    return ".onnx" in name or name == SIGNATURES


def check_replaceable(folder: PathLike) -> None:
    """Raise unless the folder is absent, empty, or an earlier export with nothing added."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise ValueError(f"cannot export to {path}: it is a file")
    leaves = (p for p in path.rglob("*") if not p.is_dir() or not any(p.iterdir()))
    found = {p.relative_to(path).as_posix() for p in leaves}
    ours = {MANIFEST, *Manifest.read(path).files} if MANIFEST in found else set()
    if others := sorted(found - ours):
        raise ValueError(f"{path} is not overwritten: it holds other files, such as {others[0]}")
