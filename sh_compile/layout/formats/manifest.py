"""What the ``manifest.json`` of any folder has: the model, its state, and the other files."""

from __future__ import annotations

import shlex
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field

from ...files import PathLike, checksum, restore_folder
from ...report import Limit, Report, SiteReport
from ..fingerprint import LogitFingerprint
from ..signature import OptionalIO
from . import DtypeName, FileName, JsonFormat, Schema, added, editable
from .layout import StoredLayout

MANIFEST = "manifest.json"
SIMHASHES = "signatures.bin"  # with recall: uint8 [vocabulary, bytes]
PUNCTUATION = "punctuation.bin"  # with an index and a tokenizer: uint8 [vocabulary]
ENCODER_WEIGHTS = "front.safetensors"  # those that the encoder's own code reads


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
    """A ``Report`` in a file. Its field names are public, and cannot change."""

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
    """The fields that an export and a saved folder have in common."""

    ADVICE: ClassVar[str] = ""  # ends the error message about a file that has been changed

    model: str  # the fingerprint of the weights
    behaviour: LogitFingerprint | None = added()
    source: str  # the hub id or folder that they came from, if known
    dtype: DtypeName
    layout: StoredLayout
    report: StoredReport
    files: dict[FileName, int]  # name -> bytes
    checksums: dict[str, int] = Field(default={})  # CRC-32; of text, without carriage returns
    value_checksums: dict[str, int] | None = added()  # of JSON and templates, however spelled
    edited: tuple[str, ...] | None = added()  # the files that the user has changed on purpose
    message_ends: tuple[int, ...] | None = added()  # with recall
    ports: StoredOptionalIO | None = added()  # the step's optional inputs and outputs
    front: str | None = added()  # the class in transformers whose encoder it holds

    @staticmethod
    def is_fixed(name: str) -> bool:
        """Return whether a file belongs to the compiled model, and so cannot be edited."""
        return name in (SIMHASHES, PUNCTUATION, ENCODER_WEIGHTS)

    def load_optional_io(self) -> OptionalIO:
        return OptionalIO(**dict(self.ports or {}))

    @classmethod
    def read(cls, folder: PathLike) -> Self:
        restore_folder(folder)
        return cls.read_file(Path(folder, MANIFEST))

    def complete(self, folder: Path, edited: Collection[str] = ()) -> None:
        """List the folder's files with their checksums, and write the manifest into it."""
        found = (path for path in sorted(folder.rglob("*")) if path.is_file())
        names = [path.relative_to(folder).as_posix() for path in found]
        listed = self.listing(folder, [name for name in names if name != MANIFEST], edited)
        listed.write(folder / MANIFEST)

    def listing(self, folder: Path, names: Collection[str], edited: Collection[str]) -> Self:
        """Return a manifest that describes these files as they are now."""
        values = {
            name: editable.value_checksum(folder / name)
            for name in names
            if not self.is_fixed(name) and editable.has_values(name)
        }
        fields = {
            "files": {name: (folder / name).stat().st_size for name in names},
            "checksums": {name: self._checksum(folder, name) for name in names},
            "value_checksums": values,
            "edited": tuple(sorted(name for name in names if name in edited)) or None,
        }
        return self.model_copy(update=fields)

    def check_files(self, folder: PathLike, skip: Callable[[str], bool] | None = None) -> None:
        """Raise unless the files are as they were written, apart from graphs to ``skip``."""
        self.check_fixed_files(folder, skip)
        if differences := self.differences(folder):
            name = min(differences)
            raise ValueError(
                f"{Path(folder, name)} {differences[name]}. Unless you meant that, the folder is "
                f"damaged. If you did, run: sh-compile accept {shlex.quote(str(folder))}"
            )

    def check_fixed_files(
        self, folder: PathLike, skip: Callable[[str], bool] | None = None
    ) -> None:
        """Raise unless the graphs, the weights and the native code are as they were written."""
        for name in filter(self.is_fixed, self.files):
            if skip is not None and skip(name):
                continue
            path = Path(folder, name)
            if not path.is_file():
                raise ValueError(f"{path} is missing")
            if path.stat().st_size != self.files[name]:
                raise ValueError(
                    f"{path} is truncated or changed: it has {path.stat().st_size} bytes, not "
                    f"{self.files[name]}{self.ADVICE}"
                )
            if name in self.checksums and self._checksum(folder, name) != self.checksums[name]:
                raise ValueError(
                    f"{path} is damaged, or from another folder: its checksum differs{self.ADVICE}"
                )

    def differences(self, folder: PathLike) -> dict[str, str]:
        """Return how each file of the tokenizer or the settings differs from what was written."""
        found = {}
        for name in (name for name in self.files if not self.is_fixed(name)):
            if not Path(folder, name).is_file():
                found[name] = "is missing"
            elif not self._is_unchanged(Path(folder, name), name):
                found[name] = "is not as it was written"
        for name in editable.names_in(Path(folder)):
            if name not in self.files:
                found[name] = "has been added"
        return found

    def _is_unchanged(self, path: Path, name: str) -> bool:
        if name not in self.checksums:  # the first release recorded only the size
            return any(len(text) == self.files[name] for text in editable.spellings(path))
        if self.value_checksums and name in self.value_checksums:
            if editable.text_checksum(path) == self.checksums[name]:
                return True
            return editable.value_checksum(path) == self.value_checksums[name]
        return any(zlib.crc32(text) == self.checksums[name] for text in editable.spellings(path))

    def _checksum(self, folder: PathLike, name: str) -> int:
        if self.is_fixed(name) and not name.endswith(".json"):
            return checksum(Path(folder, name))
        return editable.text_checksum(Path(folder, name))
