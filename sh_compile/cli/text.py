"""Read text as people save it."""

import json
import statistics
import sys
from contextlib import nullcontext

from ..report import format_bytes

LARGEST = 2**28  # bytes


def read_text(path: str) -> str:
    """A file, or standard input for ``-``, with every kind of line end as ``\\n``."""
    name = "standard input" if path == "-" else path
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from error
    if len(data) > LARGEST:
        raise ValueError(f"{name} is larger than {format_bytes(LARGEST)}, the most that is read")
    # Without a byte-order mark, json judges by one Latin character. So let the characters vote.
    votes = [json.detect_encoding(data[at : at + 4]) for at in range(0, len(data[:9999]) or 1, 2)]
    encoding = votes[0] if votes[0] in ("utf-8-sig", "utf-16", "utf-32") else statistics.mode(votes)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name} is not valid {encoding.removesuffix('-sig').upper()} at byte {error.start}: "
            "save it as UTF-8 or UTF-16"
        ) from error
    if "\0" in text:
        raise ValueError(
            f"{name} is not text, or is UTF-16 without a byte-order mark: save it as UTF-8"
        )
    if not text.strip():
        raise ValueError(f"{name} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")
