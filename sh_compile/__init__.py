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
    "Plan", "Session", "UnsupportedModelError", "accept_edits", "calibrate", "export_onnx", "load",
    "load_onnx", "transform",
]  # fmt: skip

# Imported on first use, because torch and transformers take seconds.
_HOMES = {"Plan": ".layout.budget", "Session": ".session", "calibrate": ".evaluation.calibration"}
_HOMES["accept_edits"] = ".loading"
_HOMES |= dict.fromkeys(("export_onnx", "load", "load_onnx", "transform"), ".api")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    if name in ("policies", "testing"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
