"""The pictures: quality against bytes, what each layer keeps, and recall by depth."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import import_extra
from ..files import FileKind, PathLike, atomic_file, check_writable
from .answers import Mark
from .documents import TASKS
from .quality import Result
from .retention import Persistence

FORMATS = (".png", ".svg", ".pdf")
DEPTHS = 5  # rows in the picture of recall
# In each of these formats, matplotlib names itself as the maker.
PLOT_FILE = FileKind("a plot", lambda path: b"Matplotlib v" in path.read_bytes())


def check_can_plot(path: PathLike) -> None:
    """Fail before the measuring, not after."""
    import_extra("matplotlib", "plot")
    if Path(path).suffix.lower() not in FORMATS:
        raise ValueError(f"cannot plot to {path}: its name must end in {', '.join(FORMATS)}")
    check_writable(path, PLOT_FILE)


def _figure(title: str, width: float, height: float) -> Any:
    figure = import_extra("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def _save(figure: Any, path: PathLike) -> None:
    with atomic_file(path, PLOT_FILE) as scratch:
        figure.savefig(scratch, format=Path(path).suffix[1:].lower(), dpi=110)


def plot_quality(results: Sequence[Result], title: str, path: PathLike) -> None:
    full, *others = results
    panels = {"perplexity_ratio": "perplexity / full cache's", "kl": "KL divergence"}
    if full.recall is not None:
        panels["recall"] = "planted facts recalled"
    series: dict[str, list[Result]] = {}
    for result in sorted(others, key=lambda result: result.cache_bytes):
        bits = f", {result.kv_bits}-bit" if result.kv_bits else ""
        plan = ", calibrated" if result.budget.endswith(".json") else ""
        series.setdefault(f"{result.policy}{plan}{bits}", []).append(result)

    figure = _figure(title, 4 * len(panels), 4.2)
    for axes, (metric, label) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.axhline(getattr(full, metric).mean, color="grey", linestyle=":", label="full cache")
        for name, points in sorted(series.items()):
            values = [getattr(point, metric) for point in points]
            sizes = [100 * point.cache_bytes / full.cache_bytes for point in points]
            errors = [value.error or 0 for value in values]
            means = [value.mean for value in values]
            axes.errorbar(sizes, means, errors, marker="o", capsize=2, label=name)
        axes.set(xscale="log", xlabel="cache bytes, % of the full cache", ylabel=label)
        axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(alpha=0.25)
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    _save(figure, path)


def plot_retention(kept: Tensor, layers: Sequence[Persistence], title: str, path: PathLike) -> None:
    sites, _, tokens = kept.shape
    columns = min(sites, 6)
    rows = math.ceil(sites / columns)
    figure = _figure(title, max(2.1 * columns + 1, 7), 1.8 * rows + 3.2)
    top, bottom = figure.subfigures(2, 1, height_ratios=[1.8 * rows + 0.5, 2.4])

    grid = top.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flatten()
    for site, axes in enumerate(grid[:sites]):
        shown = kept[site].numpy()
        extent = (0, tokens, tokens, 0)
        image = axes.imshow(shown, "Blues", vmin=0, vmax=1, aspect="auto", extent=extent)
        axes.set_title(f"site {site}", fontsize=9)
    for axes in grid[sites:]:
        axes.set_axis_off()
    top.supxlabel("position of the token", fontsize=10)
    top.supylabel("tokens seen", fontsize=10)
    top.colorbar(image, ax=grid, shrink=0.6, label="share of KV heads that keep it")

    axes = bottom.subplots()
    axes.plot([layer.ratio for layer in layers], marker="o", label="persistence ratio")
    shares = [layer.pivotal for layer in layers]
    axes.plot(shares, marker=".", label="share of tokens that are pivotal")
    axes.set(xlabel="site", ylim=(0, 1.05))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(loc="lower left", frameon=False)
    _save(figure, path)


def plot_recall(marks: Sequence[Mark], title: str, path: PathLike) -> None:
    """For each system, the mean score of the tasks that have a right answer at some depth."""
    cells: dict[tuple[str, int, int], list[float]] = {}
    for m in marks:
        if m.depth is not None and m.measure in TASKS:
            cells.setdefault((m.system, int(m.depth * DEPTHS), m.length), []).append(m.value)
    systems = list(dict.fromkeys(s for s, *_ in cells))
    lengths = sorted({n for *_, n in cells})
    figure = _figure(title, max((0.7 * len(lengths) + 1.2) * len(systems) + 1, 7), 3.4)
    grid = figure.subplots(1, len(systems), sharey=True, squeeze=False)[0]
    for axes, system in zip(grid, systems, strict=True):
        scores = [
            [statistics.fmean(cells.get((system, depth, n), [math.nan])) for n in lengths]
            for depth in range(DEPTHS)
        ]
        extent = -0.5, len(lengths) - 0.5, 100, 0
        image = axes.imshow(scores, "viridis", vmin=0, vmax=1, aspect="auto", extent=extent)
        axes.set_xticks(range(len(lengths)), map(str, lengths))
        axes.set_title(system, fontsize=9, parse_math=False)
    grid[0].set_ylabel("depth, % of the document")
    figure.supxlabel("tokens in the document", fontsize=10)
    figure.colorbar(image, ax=grid, label="share answered")
    _save(figure, path)
