"""The input of the back ends that write folders."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..frontend.hf.encoder import Encoder, Inputs
from ..report import Report
from ..runtime import Engine


class Bundle(NamedTuple):
    """A transformed model, with all else that an export or a saved folder holds."""

    name: str  # the hub id or folder that it came from, if known
    engine: Engine
    report: Report
    add_files: Callable[[Path], None]  # writes its tokenizer and settings into a folder
    encoder: Encoder | None  # its vision, audio or text encoder
    example: Inputs | None  # of the encoder's inputs, if the user has given one
