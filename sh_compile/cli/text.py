"""Reading the text files that the commands take."""

import re
import sys
from contextlib import nullcontext

import webencodings

from ..report import format_bytes

LARGEST = 2**28  # bytes
ADVICE = "Save it as UTF-8, or as UTF-16 with a byte-order mark"
# Those that text does not hold. Tab, line ends, form feed and escape are left out.
CONTROL_CHARACTERS = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]")


def read_text(path: str) -> str:
    """Return the text of a file, or of standard input for ``-``, with each line end as ``\\n``.

    It must be UTF-8, unless it starts with the byte-order mark of UTF-16.
    """
    name = "standard input" if path == "-" else path
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from error
    if len(data) > LARGEST:
        raise ValueError(f"{name} is larger than {format_bytes(LARGEST)}, the most that is read")
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        at = error.start + len(data) - len(error.object)  # the mark has been taken off
        raise ValueError(
            f"{name} is not valid {error.encoding.upper()} at byte {at}. {ADVICE}"
        ) from error
    # UTF-16 without a mark can be valid UTF-8, with a control character in every second place.
    beginning = text[:4096]
    is_over_a_quarter_controls = 4 * len(CONTROL_CHARACTERS.findall(beginning)) > len(beginning)
    if "\0" in text or is_over_a_quarter_controls:
        raise ValueError(
            f"{name} is not text, or is UTF-32, or UTF-16 without a byte-order mark. {ADVICE}"
        )
    if not text.strip():
        raise ValueError(f"{name} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")
