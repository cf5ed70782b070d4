"""An engine as a folder holds it, apart from its runner."""

from pathlib import Path
from typing import Any

import numpy as np

from ..files import PathLike
from ..layout import Layout
from ..layout.formats.layout import StoredLayout
from ..layout.formats.manifest import SIMHASHES, Manifest, StoredOptionalIO, StoredReport
from ..report import Report
from .backend import Runner
from .cache import Weights
from .engine import Bounds, Engine
from .recall import RecallEngine, SimHashTable


def store_engine(
    folder: Path, engine: Engine, layout: Layout, report: Report, source: str
) -> dict[str, Any]:
    """Write what takes a file of its own, and return the fields of ``Contents``."""
    fields: dict[str, Any] = {
        "model": engine.weights.fingerprint(),
        "behaviour": engine.weights.behaviour(),
        "source": source,
        "dtype": layout.dtype,
        "layout": StoredLayout.of(layout),
        "report": StoredReport.model_validate(report.to_dict()),
        "files": {},
    }
    if any(optional_io := engine.runner.optional_io):
        fields["ports"] = StoredOptionalIO(**optional_io._asdict())
    if not isinstance(engine, RecallEngine):
        return fields
    engine.simhash.signatures.tofile(folder / SIMHASHES)
    return fields | {"message_ends": engine.simhash.message_ends}


def open_engine(folder: PathLike, contents: Manifest, runner: Runner) -> tuple[Engine, Report]:
    layout = contents.layout.load()
    report = contents.report.load()
    bounds = Bounds(report.vocab_size, report.limit, report.context_length)
    parts = runner, layout, Weights.known_as(contents.model, contents.behaviour), bounds
    if layout.recall is None:
        return Engine(*parts), report
    signatures = np.fromfile(Path(folder, SIMHASHES), np.uint8).reshape(bounds.vocab_size, -1)
    return RecallEngine(SimHashTable(signatures, contents.message_ends or ()), *parts), report
