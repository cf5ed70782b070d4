"""``sh_compile.onnx``: an export, whose ``manifest.json`` says all that is needed to run it."""

from pydantic import JsonValue

from . import DtypeName, FileName, Schema, added
from .manifest import Manifest

HELD = "held"  # an optional input of the eviction graphs: the number of reserved slots
VECTORS = "vectors"  # an optional input of the step: embeddings
OFFSETS = "offsets"  # another: offsets of the rotary positions
HOLDS = "holds"  # a subgraph's last output: whether it is right for inputs of these sizes


class TensorSpec(Schema):
    name: str
    dtype: DtypeName
    shape: list[int | str]


class StepGraph(Schema):
    file: FileName
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    in_place: list[str]  # the state whose input and output are proved safe to share a buffer
    max_tokens: int
    varies: bool | None = added()  # whether it loops, or has sizes that depend on the data


class EvictionGraphs(Schema):
    group: int
    first: FileName
    later: FileName


class Subgraph(Schema):
    """The graph of a module that runs before the decoder, such as a vision encoder."""

    module: str
    file: FileName
    inputs: list[TensorSpec]
    unused: list[str]  # the tensors that the module takes, and does not read
    settings: dict[str, JsonValue]  # its other arguments, which the graph has fixed
    results: str  # how the outputs nest, as torch's pytree writes it
    absent: list[int]  # the places in that which hold None


class OnnxManifest(Manifest):
    NAME = "sh_compile.onnx"
    VERSION = 3
    ADVICE = ". If you have changed the graphs on purpose, give modified=True (--modified)."

    step: StepGraph
    evictions: list[EvictionGraphs]
    parts: list[Subgraph] | None = added()

    @property
    def version(self) -> int:
        if self.layout.has_index:  # the step has one more output
            return 3
        return 1 if self.layout.recall is None and not self.load_optional_io().sources else 2

    @staticmethod
    def is_graph(name: str) -> bool:
        """Return whether a file is an ONNX graph, or the weights of one."""
        return ".onnx" in name

    @staticmethod
    def is_fixed(name: str) -> bool:
        return OnnxManifest.is_graph(name) or Manifest.is_fixed(name)
