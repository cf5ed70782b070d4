"""GGUF files, named as ``FILE.gguf`` or, on the hub, as ``OWNER/REPOSITORY/FILE.gguf``.

transformers loads their weights as floats. The integers of Q4_0 and Q8_0 are found again when the
model is quantized.
"""

import collections
import os
from typing import Any

import transformers
from transformers.utils import cached_file

from ..errors import first_line, import_extra

FITTING = {"Q4_0": 4, "Q8_0": 8}  # the types whose blocks are ours, with their bits
FLOATS = "F32", "F16", "BF16"


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not os.path.isdir(name)


def source_of(name: str) -> tuple[str, dict[str, Any]]:
    """Return what ``from_pretrained`` takes for any model's name: a place, and more arguments."""
    if not is_gguf(name):
        return name, {}
    path = os.path.abspath(_local_file(name))
    return os.path.dirname(path), {"gguf_file": os.path.basename(path)}


def as_floats() -> dict[str, Any]:
    """Return the arguments that keep transformers from using its own kernels, if it has any."""
    config_class = getattr(transformers, "GgufConfig", None)
    return {} if config_class is None else {"quantization_config": config_class(dequantize=True)}


def weight_bits_for(name: str, given: int | None, dtype: str | None) -> int | None:
    """Return the ``weight_bits`` for a file, or raise if its weights would lose twice."""
    kind = _main_type(name)
    if kind in FLOATS:
        return given
    if kind not in FITTING:
        if given == 8:
            return given
        raise ValueError(
            f"{name} is a GGUF file in {kind}, whose blocks are not ours. Take the model's Q4_0 or "
            "Q8_0 file, or give weight_bits=8 (--weight-bits 8), which adds little to its loss"
        )
    if dtype not in (None, "float32"):
        raise ValueError(f"{dtype} would round the {kind} weights of {name} again: leave dtype out")
    return given or FITTING[kind]


def _main_type(name: str) -> str:
    """Return the type in which most of the weights of a file's layers are stored."""
    gguf = import_extra("gguf", "gguf")
    path = _local_file(name)
    counts = collections.Counter[str]()
    try:
        for tensor in gguf.GGUFReader(path).tensors:
            if tensor.name.startswith("blk."):
                counts[tensor.tensor_type.name] += int(tensor.n_elements)
        return counts.most_common()[0][0]
    except Exception as error:
        raise ValueError(f"{name} is not a whole GGUF model: {first_line(error)}") from error


def _local_file(name: str) -> str:
    if os.path.isfile(name):
        return name
    try:
        owner, repository, file = name.split("/", 2)
        return str(cached_file(f"{owner}/{repository}", file))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is neither a file nor one that the hub serves") from error
