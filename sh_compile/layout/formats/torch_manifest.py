"""``sh_compile.model``: a folder with a graph of ATen operations, its weights and native code.

*Native code* is the shared libraries that were compiled from the graph for one kind of machine.
"""

from typing import Annotated, Any

from pydantic import Field

from . import Schema
from .manifest import Manifest

GRAPHS = "graphs.json"
WEIGHTS = "weights.safetensors"
NATIVE = "native"  # a folder of libraries

Library = Annotated[str, Field(pattern=rf"^{NATIVE}/\w+\.so$")]


class StoredNode(Schema):
    """One node of a graph.

    In its arguments, an object with one key stands for what JSON lacks, as ``{"node": 3}``.
    """

    op: str  # "input", "weight", "scan", "output", or the name of a function
    args: list[Any] = Field(default=[])
    kwargs: dict[Annotated[str, Field(pattern=r"^\w+$")], Any] = Field(default={})
    cell: "list[StoredNode] | None" = None  # of a scan: the graph that it runs for each token


class StoredBlock(Schema):
    nodes: list[StoredNode]
    shapes: tuple[tuple[int | None, ...], ...]  # of its inputs; None where a size varies
    stored: tuple[int, ...]  # the inputs that are weights


class StoredEviction(Schema):
    group: int
    first: bool
    nodes: list[StoredNode]


class StoredStep(Schema):
    step: list[StoredNode]
    blocks: list[StoredBlock]


class StoredGraphs(StoredStep):
    evictions: list[StoredEviction]  # one of each kind
    wide: StoredStep | None = None  # the embeddings step


class NativeStep(Schema):
    arrangement: str  # the matmul variant
    libraries: list[Library | None]  # for each block


class NativeCode(Schema):
    machine: dict[str, str]  # what it was compiled for
    steps: dict[str, NativeStep]  # by kind
    wide: dict[str, NativeStep] = Field(default={})  # embeddings steps, if the model decodes them
    evictions: dict[int, Library]  # by group, for later evictions
    kernels: Library | None = None  # the library that the others call


class TorchManifest(Manifest):
    NAME = "sh_compile.model"
    VERSION = 2

    backend: str
    native: NativeCode | None

    @property
    def version(self) -> int:
        return 2 if self.layout.has_index else 1  # with an index, the step has a second result

    @staticmethod
    def is_fixed(name: str) -> bool:
        ours = name in (GRAPHS, WEIGHTS) or name.startswith(f"{NATIVE}/")
        return ours or Manifest.is_fixed(name)
