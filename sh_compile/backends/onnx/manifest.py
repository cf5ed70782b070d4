"""``manifest.json``: all that a host needs to know to drive an exported folder."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ...cache.layout import Layout, dtype_name
from ...files import PathLike, parse_json, read_json, write_json
from ...report import Report

NAME, FORMAT, VERSION = "manifest.json", "sh_compile.onnx", 1


def output_name(state: str) -> str:
    return f"new_{state}"


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: list[int | str]


@dataclass(frozen=True)
class Step:
    file: str
    inputs: list[Port]
    outputs: list[Port]
    in_place: list[str]  # the state whose input and output are proved safe to share a buffer
    max_tokens: int


@dataclass(frozen=True)
class Evictions:
    """The graphs that free slots in one group of the layout."""

    group: int
    first: str
    later: str


@dataclass(frozen=True)
class Manifest:
    model: str  # the fingerprint of the weights
    source: str  # the hub id or folder that they came from, if known
    dtype: torch.dtype
    layout: Layout
    step: Step
    evictions: list[Evictions]
    report: Report
    files: dict[str, int]  # name -> bytes

    def write(self, folder: Path) -> None:
        header = {"format": FORMAT, "format_version": VERSION}
        write_json(folder / NAME, header | asdict(self) | {"dtype": dtype_name(self.dtype)})

    @classmethod
    def read(cls, folder: PathLike) -> Manifest:
        path = Path(folder, NAME)
        content = read_json(path, FORMAT, VERSION)
        try:
            step: dict[str, Any] = content["step"]
            step |= {side: [Port(**port) for port in step[side]] for side in ("inputs", "outputs")}
            return cls(
                model=content["model"],
                source=content["source"],
                dtype=getattr(torch, content["dtype"]),
                layout=Layout.from_json(content["layout"]),
                step=Step(**step),
                evictions=[Evictions(**entry) for entry in content["evictions"]],
                report=Report.from_dict(content["report"]),
                files=dict(content["files"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error

    def check_files(self, folder: PathLike) -> None:
        for name, size in self.files.items():
            path = Path(folder, name)
            if not path.is_file():
                raise ValueError(f"{path} is missing")
            # Users may edit the settings, and git may change their line ends.
            if ".onnx" in name and (found := path.stat().st_size) != size:
                raise ValueError(
                    f"{path} is truncated or changed: it has {found} bytes, not {size}"
                )
            if name.endswith(".json"):
                parse_json(path)
