"""Accepts an exported folder whose graphs another tool has changed, such as an ONNX quantizer.

The folder's *manifest* lists its files, and describes its *step graph*, which runs the model on
some tokens. That graph takes the cache's tensors and returns them updated. Such a tensor is
updated *in place* if its input and its output are proved safe to share a buffer.
"""

import zlib
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from ....errors import first_line
from ....files import checksum
from ....layout import output_name
from ....layout.formats.onnx_manifest import OnnxManifest, StepGraph, TensorSpec
from .aliasing import find_hazard


def as_modified(folder: Path, manifest: OnnxManifest) -> OnnxManifest:
    """Return a manifest that describes the folder as it is now.

    Only what is still safe is updated in place. The model's fingerprint is computed anew, so a
    cache that was saved from the unchanged model is refused.
    """
    manifest.check_files(folder, skip=OnnxManifest.is_graph)
    step = manifest.step
    path = folder / step.file
    try:
        graph = ir.load(path).graph
    except Exception as error:
        raise ValueError(f"{path} cannot be read: {first_line(error)}") from error
    _check_signature(graph, step, path)

    in_place = [
        name for name in step.in_place if find_hazard(graph, name, output_name(name)) is None
    ]
    return manifest.model_copy(
        update={
            "model": _fingerprint(graph, path),
            "behaviour": None,  # the fingerprint of the logits, which are no longer known
            "step": step.model_copy(update={"in_place": in_place}),
        }
    )


def _check_signature(graph: ir.Graph, step: StepGraph, path: Path) -> None:
    """Raise unless the graph's inputs and outputs have the manifest's names and dtypes."""
    # An input with an initializer is optional, and the manifest lists only the required ones.
    required = [value for value in graph.inputs if not value.is_initializer()]
    changed = _changed_names(step.inputs, required) or _changed_names(step.outputs, graph.outputs)
    if changed:
        raise ValueError(f"{path} must keep its inputs and outputs, but {min(changed)} has changed")


def _changed_names(specs: Iterable[TensorSpec], values: Iterable[ir.Value]) -> set[str]:
    """Return the names of the tensors that are missing, are new, or have another dtype."""
    expected = {(spec.name, spec.dtype) for spec in specs}
    actual: set[tuple[str | None, str | None]] = set()
    for value in values:
        dtype = None if value.dtype is None else value.dtype.numpy().name
        actual.add((value.name, dtype))
    return {str(name) for name, _ in actual.symmetric_difference(expected)}


def _fingerprint(graph: ir.Graph, path: Path) -> str:
    """Hash the graph's file, which is at ``path``, and the files of its external weights."""
    files = {path}
    for value in graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            files.add(Path(value.const_value.path))
    checksums = [checksum(file) for file in sorted(files) if file.is_file()]
    return f"{zlib.crc32(str(checksums).encode()):08x}"
