"""A transformed model, as the back ends that write folders take it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..frontend.hf.encoder import Encoder, Inputs
from ..report import Report
from ..runtime import Engine


class Bundle(NamedTuple):
    name: str  # the hub id or folder that it came from, if known
    engine: Engine
    report: Report
    add_files: Callable[[Path], None]  # its tokenizer and settings
    encoder: Encoder | None  # its towers or its encoder
    example: Inputs | None  # for those, if the user has given one
