"""Give any PyTorch decoder a KV cache of fixed size: ``lm = sh_compile.transform(model)``."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import UnsupportedModelError

if TYPE_CHECKING:
    from .api import export_onnx, load, load_onnx, transform
    from .evaluation.calibration import calibrate
    from .layout.budget import Plan
    from .loading import accept_edits
    from .session import Session

__all__ = [
    "Plan",
    "Session",
    "UnsupportedModelError",
    "accept_edits",
    "calibrate",
    "export_onnx",
    "load",
    "load_onnx",
    "transform",
]

# These are imported on first use, because torch and transformers take seconds to import.
_LAZY_SUBMODULES = ("policies", "testing")
_LAZY_ATTRIBUTES = {
    "Plan": ".layout.budget",
    "Session": ".session",
    "accept_edits": ".loading",
    "calibrate": ".evaluation.calibration",
    "export_onnx": ".api",
    "load": ".api",
    "load_onnx": ".api",
    "transform": ".api",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_ATTRIBUTES:
        module = importlib.import_module(_LAZY_ATTRIBUTES[name], __name__)
        return getattr(module, name)
    if name in _LAZY_SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
