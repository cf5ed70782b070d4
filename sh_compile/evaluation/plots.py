"""The plots of ``eval`` and ``inspect``: quality against bytes, retention, and recall by depth.

A *site* is one attention operation in the graph, usually one for each layer. *Retention* is which
tokens a site's cache keeps over time. The plot of *recall* shows how well questions about a
document are answered. An answer's *depth* is the share of the document that comes before it.
"""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from ..errors import import_extra
from ..files import FileKind, PathLike, atomic_file, check_writable
from .answers import Score
from .documents import TASKS
from .quality import Result
from .retention import Persistence

if TYPE_CHECKING:
    from matplotlib.figure import Figure  # an optional dependency

FORMATS = (".png", ".svg", ".pdf")
DEPTH_BINS = 5  # rows in the heat map of recall
# In each of these formats, matplotlib names itself as the maker.
PLOT_FILE = FileKind("a plot", lambda path: b"Matplotlib v" in path.read_bytes())


def check_can_plot(path: PathLike) -> None:
    """Raise unless a plot can be written to ``path``. Call it before a long measurement."""
    import_extra("matplotlib", "plot")
    if Path(path).suffix.lower() not in FORMATS:
        raise ValueError(f"cannot plot to {path}: its name must end in {', '.join(FORMATS)}")
    check_writable(path, PLOT_FILE)


def _figure(title: str, width: float, height: float) -> "Figure":
    figure = import_extra("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def _save(figure: "Figure", path: PathLike) -> None:
    with atomic_file(path, PLOT_FILE) as scratch:
        figure.savefig(scratch, format=Path(path).suffix[1:].lower(), dpi=110)


def plot_quality(results: Sequence[Result], title: str, path: PathLike) -> None:
    """Plot each metric against the cache's size. The first result must be the full cache's."""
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
    """Plot ``retention.kept_over_time`` as a heat map for each site, above their persistence."""
    sites, _, tokens = kept.shape
    columns = min(sites, 6)
    rows = math.ceil(sites / columns)
    figure = _figure(title, max(2.1 * columns + 1, 7), 1.8 * rows + 3.2)
    heights = [1.8 * rows + 0.5, 2.4]
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=heights).flatten()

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


def plot_recall(scores: Sequence[Score], title: str, path: PathLike) -> None:
    """Plot a needle-in-a-haystack heat map for each system: mean score by depth and length."""
    cells: dict[tuple[str, int, int], list[float]] = {}  # by (system, depth's bin, length)
    for score in scores:
        if score.depth is not None and score.measure in TASKS:
            cell = (score.system, int(score.depth * DEPTH_BINS), score.length)
            cells.setdefault(cell, []).append(score.value)
    systems = list(dict.fromkeys(system for system, _, _ in cells))
    lengths = sorted({length for _, _, length in cells})
    figure = _figure(title, max((0.7 * len(lengths) + 1.2) * len(systems) + 1, 7), 3.4)
    grid = figure.subplots(1, len(systems), sharey=True, squeeze=False)[0]
    for axes, system in zip(grid, systems, strict=True):
        means = [
            [statistics.fmean(cells.get((system, depth, n), [math.nan])) for n in lengths]
            for depth in range(DEPTH_BINS)
        ]
        extent = -0.5, len(lengths) - 0.5, 100, 0
        image = axes.imshow(means, "viridis", vmin=0, vmax=1, aspect="auto", extent=extent)
        axes.set_xticks(range(len(lengths)), map(str, lengths))
        axes.set_title(system, fontsize=9, parse_math=False)
    grid[0].set_ylabel("depth, % of the document")
    figure.supxlabel("tokens in the document", fontsize=10)
    figure.colorbar(image, ax=grid, label="share answered")
    _save(figure, path)
