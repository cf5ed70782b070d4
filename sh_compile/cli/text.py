"""Read text as people save it."""

import json
import statistics
import sys
from pathlib import Path


def read_text(path: str) -> str:
    """A file, or standard input for ``-``, with every kind of line end as ``\\n``."""
    name = "standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from error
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
