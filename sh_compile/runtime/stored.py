"""An engine as a folder holds it, apart from its runner."""

from pathlib import Path
from typing import Any

import numpy as np

from ..files import PathLike
from ..layout import Layout
from ..layout.formats.contents import SIGNATURES, Contents, StoredPorts, StoredReport
from ..layout.formats.layout import StoredLayout
from ..report import Report
from .backend import Runner
from .cache import Weights
from .engine import Bounds, Engine
from .recall import Lexicon, RecallEngine


def store_engine(
    folder: Path, engine: Engine, layout: Layout, report: Report, source: str
) -> dict[str, Any]:
    """Write what takes a file of its own, and return the fields of ``Contents``."""
    fields: dict[str, Any] = {
        "model": engine.weights.fingerprint(), "behaviour": engine.weights.behaviour(),
        "source": source, "dtype": layout.dtype, "layout": StoredLayout.of(layout),
        "report": StoredReport.model_validate(report.to_dict()), "files": {},
    }  # fmt: skip
    if any(ports := engine.runner.ports):
        fields["ports"] = StoredPorts(**ports._asdict())
    if not isinstance(engine, RecallEngine):
        return fields
    engine.lexicon.signatures.tofile(folder / SIGNATURES)
    return fields | {"message_ends": engine.lexicon.message_ends}


def open_engine(folder: PathLike, contents: Contents, runner: Runner) -> tuple[Engine, Report]:
    layout, report = contents.layout.load(), contents.report.load()
    bounds = Bounds(report.vocab_size, report.limit, report.context_length)
    parts = runner, layout, Weights.known_as(contents.model, contents.behaviour), bounds
    if layout.recall is None:
        return Engine(*parts), report
    signatures = np.fromfile(Path(folder, SIGNATURES), np.uint8).reshape(bounds.vocab_size, -1)
    return RecallEngine(Lexicon(signatures, contents.message_ends or ()), *parts), report
