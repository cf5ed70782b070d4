"""Replacing files and folders."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from sh_compile import files
from sh_compile.files import atomic_file, atomic_folder, restore_folder

KILLED = """
import os, pathlib, runpy, signal, sys
renames, rename = iter(range(9)), pathlib.Path.rename
def dying(self, target):
    if next(renames) == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(self, target)
pathlib.Path.rename = dying
with runpy.run_path(sys.argv[1])["atomic_folder"](sys.argv[2]) as scratch:
    (scratch / "file").write_text("new")
"""


def write_folder(path, text):
    with atomic_folder(path) as scratch:
        (scratch / "file").write_text(text)


@pytest.mark.parametrize("rename", [0, 1])
def test_a_kill_loses_nothing_and_leftovers_are_cleared(tmp_path, rename):
    write_folder(folder := tmp_path / "[export]", "old")
    killed = subprocess.run([sys.executable, "-c", KILLED, files.__file__, folder, str(rename)])
    assert killed.returncode == -signal.SIGKILL and folder.exists() == (rename == 0)
    restore_folder(folder)
    assert (folder / "file").read_text() == "old" and len(os.listdir(tmp_path)) == 2
    write_folder(folder, "newer")
    assert list(tmp_path.iterdir()) == [folder]


def test_the_scratch_of_a_process_that_lives_is_left_alone(tmp_path):
    with atomic_folder(tmp_path / "export") as scratch:
        write_folder(tmp_path / "export", "first")
        (scratch / "file").write_text("second")
    assert (tmp_path / "export" / "file").read_text() == "second"


def test_what_is_replaced_keeps_its_mode(tmp_path):
    write_folder(folder := tmp_path / "export", "old")
    modes = {folder: 0o750, folder / "file": 0o640}
    for path, mode in modes.items():
        path.chmod(mode)
    write_folder(folder, "new")
    files.write_json(folder / "file", "newer")
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limit on a file's size")
def test_a_disk_that_takes_no_more_is_an_os_error(tmp_path):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as caught, atomic_file(tmp_path / "cache") as scratch:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
        try:
            safetensors.numpy.save_file({"x": np.zeros(9999)}, scratch)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG and Path(caught.value.filename).name == "cache"
    assert not list(tmp_path.iterdir())
