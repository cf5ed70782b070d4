"""The files that users keep: a schema for each, apart from the classes that work on them.

A released schema is a promise. A new field needs a default, and any other change a new version.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from ...files import FileKind, PathLike, json_text, parse_json, write_json


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True)


def _within_folder(name: str) -> str:
    path = PureWindowsPath(name)  # which knows both separators, and drives
    if path.anchor or ".." in path.parts or not path.parts:
        raise ValueError(f"{name!r} is not a file within the folder")
    return name


FileName = Annotated[str, AfterValidator(_within_folder)]
DtypeName = Annotated[str, Field(pattern=r"^(bool|(u?int|b?float|complex)\d+\w*)$")]


def added() -> Any:
    """Declare an optional field that a later release added. It is not written while it is None."""
    return Field(None, exclude_if=lambda value: value is None)


class Format(Schema):
    """The schema of a whole file."""

    NAME: ClassVar[str]
    VERSION: ClassVar[int]
    FAULT: ClassVar[str] = "is damaged"

    @property
    def version(self) -> int:
        """The earliest version that can hold this file, so that earlier releases open it."""
        return self.VERSION

    def dump(self) -> dict[str, Any]:
        return {"format": self.NAME, "format_version": self.version} | self.model_dump(mode="json")

    @classmethod
    def parse(cls, content: object, path: PathLike) -> Self:
        """Validate a file's content, of this version or an earlier one. ``path`` names it."""
        if not isinstance(content, Mapping) or content.get("format") != cls.NAME:
            raise ValueError(f"{path} is not a file of the format {cls.NAME}")
        version = str(content.get("format_version"))
        if not version.isdecimal() or int(version) < 1:
            raise ValueError(f"{path} has no valid format_version")
        if int(version) > cls.VERSION:
            raise ValueError(
                f"{path} has the newer format version {version}; this release reads up to "
                f"{cls.VERSION}. Upgrade sh_compile."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise ValueError(f"{path} {cls.FAULT}: {place}: {first['msg']}") from error


class JsonFormat(Format):
    """JSON with a checksum of its values.

    Damage leaves the spacing as it was. Other spacing shows that a program has written the file
    anew, as it may, and the checksum is then void.
    """

    @classmethod
    def file_kind(cls) -> FileKind:
        """Return what tells an earlier file of this format, which a new one may replace."""
        name = f"a file of the format {cls.NAME}"
        return FileKind.of_json(name, lambda content: content.get("format") == cls.NAME)

    def write(self, path: PathLike) -> None:
        content = self.dump()
        write_json(path, content | {"checksum": _checksum(content)}, self.file_kind())

    @classmethod
    def read_file(cls, path: PathLike) -> Self:
        content = parse_json(path)
        parsed = cls.parse(content, path)
        as_written = (
            Path(path).read_bytes().splitlines() == json_text(content).encode().splitlines()
        )
        if as_written and "checksum" in content and content.pop("checksum") != _checksum(content):
            raise ValueError(
                f"{path} is damaged: its checksum differs. If you have edited the file, take out "
                'its "checksum".'
            )
        return parsed


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
