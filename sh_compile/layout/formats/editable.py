"""The files of a folder that hold its tokenizer, chat template and settings.

Editors, git and formatters save such files anew with other line ends, a byte-order mark or other
spacing. So they are compared by what they say, and not by their bytes.
"""

import codecs
import contextlib
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import webencodings

from ...files import PathLike

# What transformers reads from a folder if it is there, whether or not the manifest lists it.
PATTERNS = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "*processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


def names_in(folder: Path) -> list[str]:
    """Return the files in a folder that decide how text is tokenized or generated."""
    found = (path for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def has_values(name: str) -> bool:
    """Return whether a file is JSON or a template, whose meaning is apart from its spelling."""
    return name.endswith((".json", ".jinja"))


def text_checksum(path: Path) -> int:
    """Return the CRC-32 of a file's bytes, with Windows' line ends as ``\\n``."""
    return zlib.crc32(path.read_bytes().replace(b"\r\n", b"\n"))


def value_checksum(path: Path) -> int | None:
    """Return the CRC-32 of what a JSON file or a template says, or None if it cannot be read."""
    try:
        if path.suffix == ".jinja":
            return zlib.crc32(_template(path).encode())
        content = json.loads(_text(path), parse_float=_number)
        return zlib.crc32(json.dumps(content, sort_keys=True).encode())
    except (ValueError, RecursionError):
        return None


def spellings(path: Path) -> Iterator[bytes]:
    """Yield the file's content in each form that transformers and tokenizers write.

    A manifest without ``value_checksums`` describes one of these, if the content is unchanged.
    """
    yield path.read_bytes().replace(b"\r\n", b"\n")
    with contextlib.suppress(ValueError, RecursionError):
        if path.suffix == ".jinja":
            template = _template(path)
            yield f"{template}\n".encode()
            if not template.endswith("\n"):
                yield template.encode()
        elif path.suffix == ".json":
            content = json.loads(_text(path))
            yield json.dumps(content, indent=2, ensure_ascii=False).encode()
            for only_ascii in (True, False):
                text = json.dumps(content, indent=2, sort_keys=True, ensure_ascii=only_ascii)
                yield f"{text}\n".encode()


@contextlib.contextmanager
def without_marks(folder: PathLike) -> Iterator[PathLike]:
    """Yield the folder, or if any of these files has a byte-order mark, one with plain copies.

    transformers and tokenizers reject a mark in JSON, and would print one in a template.
    """
    names = names_in(Path(folder)) if folder else []  # Path("") is the working directory
    marked = [name for name in names if has_values(name) and _has_mark(Path(folder, name))]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in Path(folder).iterdir():
            if path.name == "additional_chat_templates":
                shutil.copytree(path, Path(scratch, path.name))
            elif path.name in names or path.suffix in (".json", ".model", ".py", ".spm", ".txt"):
                shutil.copyfile(path, Path(scratch, path.name))
        for name in marked:
            Path(scratch, name).write_bytes(_text(Path(folder, name)).encode())
        yield scratch


def _has_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _text(path: Path) -> str:
    return webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]


def _template(path: Path) -> str:
    """Return a template as Jinja reads it, which drops one last line end."""
    return re.sub(r"\r\n?", "\n", _text(path)).removesuffix("\n")


def _number(text: str) -> float | int:
    """JavaScript and jq write 1.0 as 1."""
    number = float(text)
    return int(number) if number.is_integer() else number
