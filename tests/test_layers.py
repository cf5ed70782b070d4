"""The rules on imports can fail, and the documented names stay where they are."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("file", "line", "contract"),
    [
        ("passes/step/pick_logits.py", "from sh_compile import compiler", "Each layer"),
        ("passes/analysis/blocks.py", "from ..shard import cut_weights", "Only the pipeline"),
        ("passes/step/pick_logits.py", "import sh_compile.passes.pipeline", "Only the pipeline"),
        ("sh_compile/runtime/cache.py", "def late():\n    import torch", "The runtime"),
        ("sh_compile/files.py", "import torch.nn", "The runtime"),
        ("sh_compile/runtime/cache.py", "def late():\n    from . import engine", "No import"),
        ("sh_compile/runtime/cache.py", "if TYPE_CHECKING:\n    from . import Engine", "No import"),
    ],
)
def test_a_wrong_import_fails_the_lint(file, line, contract, tmp_path):
    for name in ("sh_compile", "passes"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "tests").mkdir()
    shutil.copy(ROOT / "tests" / "cycles.py", tmp_path / "tests")
    (tmp_path / file).write_text(f"{(ROOT / file).read_text()}\n{line}\n")
    tools = [f"BIN={Path(sys.executable).parent}", "VENV=none", "--old-file=none/.dev"]
    result = subprocess.run(["make", "lint", *tools], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and re.search(f"{contract}.* BROKEN", result.stdout), result


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("", "Plan Session UnsupportedModelError calibrate export_onnx load load_onnx transform"),
        (".policies", "H2O Merge Policy Queries Scissorhands Slots Update Window"),
        (".policies.base", "Policy Queries Slots Update"),
        (".testing", "assert_parity assert_snapshot watch_passes"),
        (".optimum", "ShCompileModelForCausalLM"),
        (".passes.pipeline", "canonicalize make_step add_cache"),
        (".cli", "main"),
    ],
)
def test_documented_names(module, names):
    found = importlib.import_module(f"sh_compile{module}")
    assert [name for name in names.split() if not callable(getattr(found, name, None))] == []
