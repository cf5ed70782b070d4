"""What a user sees while waiting."""

import contextvars
import io
import sys
import time

import sh_compile
from sh_compile import progress
from . import plain


def test_each_wait_of_the_public_functions_is_a_stage(capsys, tmp_path):
    def work():
        progress.IN_LOGS.set(True)
        lm = sh_compile.transform(plain.rotary(layers=1), 24, backend="eager", recall=False)
        sh_compile.export_onnx(lm, tmp_path)
        sh_compile.load(tmp_path)

    contextvars.copy_context().run(work)
    stages = [line.split()[0] for line in capsys.readouterr().err.splitlines()]
    assert stages == ["Capturing", "Inserting", "Converting", "Verifying", "Loading"]


def test_a_notebook_is_told_only_of_long_waits(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", stream)
    with progress.stage("Quick"):
        pass
    monkeypatch.setattr(progress, "LONG_WAIT", 0.01)
    with progress.stage("Slow"):
        deadline = time.monotonic() + 10
        while not stream.getvalue().endswith("\n") and time.monotonic() < deadline:
            time.sleep(0.01)
    assert stream.getvalue() == "Slow ...\n"
