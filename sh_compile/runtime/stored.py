"""An engine in a saved or exported folder: all of it but the graphs, which are the back end's."""

from pathlib import Path
from typing import Any

import numpy as np

from ..files import PathLike
from ..layout import Layout
from ..layout.formats.layout import StoredLayout
from ..layout.formats.manifest import SIMHASHES, Manifest, StoredOptionalIO, StoredReport
from ..report import Report
from .bounds import Bounds
from .engine import Engine
from .recall import Punctuation, SimHashTable, retriever_for
from .runner import Runner
from .weights import Weights


def store_engine(
    folder: Path, engine: Engine, layout: Layout, report: Report, source: str
) -> dict[str, Any]:
    """Write the engine's own files, and return the fields that it gives the folder's manifest.

    ``source`` is the hub id or the folder that the model came from.
    """
    fields: dict[str, Any] = {
        "model": engine.weights.fingerprint(),
        "behaviour": engine.weights.behaviour(),
        "source": source,
        "dtype": layout.dtype,
        "layout": StoredLayout.of(layout),
        "report": StoredReport.model_validate(report.to_dict()),
        "files": {},
    }
    optional_io = engine.runner.optional_io
    if any(optional_io):
        fields["ports"] = StoredOptionalIO(**optional_io._asdict())
    if engine.recaller is not None:
        engine.recaller.retriever.save(folder)
        fields["message_ends"] = engine.recaller.retriever.message_ends
    return fields


def open_engine(folder: PathLike, manifest: Manifest, runner: Runner) -> tuple[Engine, Report]:
    """Build the engine of a folder, around a runner that has loaded the folder's graphs."""
    layout = manifest.layout.load()
    report = manifest.report.load()
    bounds = Bounds(report.vocab_size, report.limit, report.context_length)
    retriever = None
    if layout.recall is not None:
        simhashes = np.fromfile(Path(folder, SIMHASHES), np.uint8).reshape(report.vocab_size, -1)
        retriever = retriever_for(
            layout,
            SimHashTable(simhashes),
            Punctuation.read(Path(folder), manifest),
            manifest.message_ends or (),
            bounds.longest,
        )
    weights = Weights.known_as(manifest.model, manifest.behaviour)
    return Engine(runner, layout, weights, bounds, retriever=retriever), report
