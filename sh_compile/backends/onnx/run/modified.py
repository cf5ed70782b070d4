"""A folder whose graphs another tool has changed, such as ONNX Runtime's optimiser or quantizer."""

import zlib
from pathlib import Path

import onnx_ir as ir

from ....errors import first_line
from ....files import checksum
from ....layout import output_name
from ....layout.formats.onnx_manifest import OnnxManifest
from .aliasing import find_hazard


def as_modified(folder: Path, manifest: OnnxManifest) -> OnnxManifest:
    """Return a manifest that describes the folder as it is now.

    Aliasing is proved anew, and the fingerprint changes, so the original's caches are refused.
    """
    manifest.check_files(folder, skip=OnnxManifest.is_graph)
    step = manifest.step
    path = folder / manifest.step.file
    try:
        graph = ir.load(path).graph
    except Exception as error:
        raise ValueError(f"{path} cannot be read: {first_line(error)}") from error
    given = [value for value in graph.inputs if not value.is_initializer()]
    for specs, values in ((step.inputs, given), (step.outputs, graph.outputs)):
        actual = {(v.name, v.dtype and v.dtype.numpy().name) for v in values}
        changed = actual ^ {(spec.name, spec.dtype) for spec in specs}
        if changed:
            name = min(str(name) for name, _ in changed)
            raise ValueError(f"{path} must keep its inputs and outputs, but {name} has changed")

    in_place = [n for n in step.in_place if find_hazard(graph, n, output_name(n)) is None]
    tensors = (value.const_value for value in graph.initializers.values())
    files = {Path(x.path) for x in tensors if isinstance(x, ir.ExternalTensor)} | {path}
    sums = [checksum(file) for file in sorted(files) if file.is_file()]
    return manifest.model_copy(
        update={
            "model": f"{zlib.crc32(str(sums).encode()):08x}",
            "behaviour": None,
            "step": step.model_copy(update={"in_place": in_place}),
        }
    )
