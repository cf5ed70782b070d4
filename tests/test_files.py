"""Replacing files and folders."""

import errno
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from sh_compile import Plan, files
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


PLAN = Plan([[20, 20]], 4)


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    PLAN.save(pipe)
    reader.join(10)
    PLAN.save(tmp_path / "plan.json")
    assert received == [(tmp_path / "plan.json").read_bytes()] and pipe.is_fifo()
    with pytest.raises(ValueError, match="a pipe or a device"):
        write_folder(pipe, "new")


def test_a_terminal_and_an_open_file_are_written_to(tmp_path):
    screen, terminal = os.openpty()
    files.write_json(os.ttyname(terminal), "shown")
    assert os.read(screen, 7) == b'"shown"' and Path(os.ttyname(terminal)).is_char_device()
    os.close(screen)
    os.close(terminal)
    with open(tmp_path / "log", "ab", buffering=0) as log:
        log.write(b"earlier\n")
        files.write_json(f"/dev/fd/{log.fileno()}", 1)
    assert (tmp_path / "log").read_bytes() == b"earlier\n1\n"


def test_a_socket_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # its path must be short
    with socket.socket(socket.AF_UNIX) as own, pytest.raises(ValueError, match="socket"):
        own.bind("socket")
        PLAN.save("socket")
    assert Path("socket").is_socket()


def test_a_link_stays_a_link(tmp_path):
    (link := tmp_path / "link").symlink_to("plan.json")
    for plan in (Plan([[24]], 4), PLAN):
        plan.save(link)
        assert link.is_symlink() and Plan.load(tmp_path / "plan.json") == plan
    (link := tmp_path / "latest").symlink_to("folder")
    for text in ("old", "new"):
        write_folder(link, text)
        assert link.is_symlink() and (tmp_path / "folder" / "file").read_text() == text


@pytest.mark.parametrize("content", [b"A book.", b'{"format": "other"}', b"[]", b"\xff\x00"])
def test_a_file_of_another_kind_is_not_replaced_unless_it_is_empty(content, tmp_path):
    (path := tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(ValueError, match="is not overwritten"):
        PLAN.save(path)
    assert path.read_bytes() == content
    path.write_bytes(b"")
    PLAN.save(path)
    assert Plan.load(path) == PLAN


def test_an_output_may_be_no_input_under_any_name(tmp_path):
    (book := tmp_path / "book").write_text("A book.")
    (tmp_path / "soft").symlink_to(book)
    (tmp_path / "hard").hardlink_to(book)
    for name in ("book", "soft", "hard"):
        with pytest.raises(ValueError, match="also an input"):
            files.check_distinct([tmp_path / name], ["-", None, book])
    with pytest.raises(ValueError, match="another output"):
        files.check_distinct([tmp_path / "new", f"{tmp_path}/./new"], [])
