"""The files that users keep: a schema for each, apart from the classes that work on them.

A released schema is a promise. A new field needs a default, and any other change a new version.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...files import PathLike, json_text, parse_json, write_json


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True)


def added() -> Any:
    """A field that a later version brought. A file that has no use for it leaves it out."""
    return Field(None, exclude_if=lambda value: value is None)


class Format(Schema):
    """The schema of a whole file."""

    NAME: ClassVar[str]
    VERSION: ClassVar[int]
    FAULT: ClassVar[str] = "is damaged"

    @property
    def version(self) -> int:
        """The earliest that can hold this file, so that earlier releases open what they can."""
        return self.VERSION

    def dump(self) -> dict[str, Any]:
        return {"format": self.NAME, "format_version": self.version} | self.model_dump(mode="json")

    @classmethod
    def parse(cls, content: object, path: PathLike) -> Self:
        """Takes this version and all earlier ones. ``path`` is for messages."""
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

    def write(self, path: PathLike) -> None:
        write_json(path, (content := self.dump()) | {"checksum": _checksum(content)})

    @classmethod
    def read_file(cls, path: PathLike) -> Self:
        parsed = cls.parse(content := parse_json(path), path)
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
