"""Makes a checkout's top-level ``passes/`` folder importable as ``sh_compile.passes``.

A built package holds the real folder at this place, and not this file.
"""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from passes import *  # noqa: F403
else:
    _init = Path(__file__).resolve().parents[2] / "passes" / "__init__.py"
    _spec = importlib.util.spec_from_file_location(__name__, _init)
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
