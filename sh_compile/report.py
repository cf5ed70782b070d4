"""What the compiler found in a model, and what the cache will cost."""

from dataclasses import asdict, dataclass, replace
from typing import Any


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def format_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@dataclass(frozen=True)
class Limit:
    """The longest sequence for which the graph equals the model, and the reason why."""

    tokens: int
    reason: str


@dataclass(frozen=True)
class SiteReport:
    """One attention in the graph (a *site*), with its mask and the cache slots that it gets."""

    module: str
    heads: int
    kv_heads: int
    mask: str
    slots: tuple[int, ...]  # for each KV head
    notes: tuple[str, ...]
    lowering: str | None = None  # where the native kernel is in use: whether this site has it


@dataclass(frozen=True)
class Report:
    """What ``transform`` found and built. Print it, or take ``to_dict()``.

    Sizes in bytes are for one sequence.
    """

    model: str
    policy: str
    chunk: int
    kv_bits: int | None
    sites: tuple[SiteReport, ...]
    cache_bytes: int
    full_cache_bytes: int  # at `compared_at` tokens
    compared_at: int
    vocab_size: int
    context_length: int | None  # what the model was trained for
    limit: Limit | None
    notes: tuple[str, ...]
    weight_bits: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = [["site", "module", "heads", "kv heads", "mask", "slots", ""]]
        for number, site in enumerate(self.sites):
            slots = site.slots[:1] if len(set(site.slots)) == 1 else site.slots
            cells = (number, site.module, site.heads, site.kv_heads, site.mask)
            notes = "; ".join(filter(None, [*site.notes, site.lowering]))
            rows.append([*map(str, cells), " ".join(map(str, slots)), notes])
        bits = f", {self.kv_bits}-bit cache" if self.kv_bits else ""
        bits += f", {self.weight_bits}-bit weights" if self.weight_bits else ""
        lines = [
            f"{self.model}: {len(self.sites)} attention sites, policy {self.policy}, "
            f"chunk {self.chunk}{bits}",
            format_table(rows),
            f"cache: {format_bytes(self.cache_bytes)} a sequence at any length; a full cache takes "
            f"{format_bytes(self.full_cache_bytes)} at {self.compared_at} tokens "
            f"({describe_saving(self.cache_bytes, self.full_cache_bytes)})",
        ]
        if self.limit is not None:
            lines.append(f"limit: {self.limit.tokens} tokens, because {self.limit.reason}")
        return "\n".join([*lines, *self.notes])


def without_kernels(report: Report) -> Report:
    """Return the report for a back end or device that has no native kernels."""
    return replace(report, sites=tuple(replace(site, lowering=None) for site in report.sites))


def describe_saving(ours: int, full: int) -> str:
    return f"{full / ours:.1f} times as much" if full > 1.05 * ours else "no saving"
