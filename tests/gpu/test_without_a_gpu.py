"""What CI runs of the GPU tests: a quick part on the stand-in, and the runner of `make gpu`."""

import subprocess
import sys

import pytest
import torch

from . import hardware

QUICK = [
    "tests/gpu/test_standin.py",
    "tests/gpu/test_cuda_graphs.py",
    "tests/gpu/test_steps.py::test_a_step_is_one_copy_and_one_replay_with_no_wait[llama]",
    "tests/gpu/test_parity.py::test_torch[llama-inductor]",
]


@pytest.mark.skipif(
    torch.backends.cuda.is_built() or sys.platform != "linux",
    reason="the stand-in needs a CPU build of torch, on Linux",
)
def test_the_quick_part_passes_on_the_stand_in():
    """It runs in a process of its own, since the stand-in changes torch for good."""
    command = [sys.executable, "-m", "tests.gpu.standin", "-m", "pytest", "-q", *QUICK]
    command += ["-k", "not inductors_kernels"]
    result = subprocess.run(command, cwd=hardware.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout, result.stdout


def test_a_run_that_is_killed_has_written_its_tracebacks(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import os\n"
        "def test_fails(): raise ValueError('the cause')\n"
        "def test_dies(): os.kill(os.getpid(), 9)\n"
    )
    results = tmp_path / "results.txt"
    arguments = ["-m", "pytest", "-p", "tests.gpu.results", f"--results={results}", tmp_path]
    assert not hardware.run_stage([*arguments, "--disable-plugin-autoload"], tmp_path / "log", 300)
    written = results.read_text()
    assert "ValueError: the cause" in written and written.endswith("::test_dies\n")


def test_a_stage_is_stopped_when_its_time_is_spent(tmp_path):
    assert not hardware.run_stage(["-c", "import time; time.sleep(600)"], tmp_path / "log", 0.1)
    assert "Stopped" in (tmp_path / "log").read_text()
