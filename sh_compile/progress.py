"""Messages and progress, on standard error. Nothing that is printed is read as markup."""

import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

IN_LOGS = contextvars.ContextVar("IN_LOGS", default=False)  # whether to show it without a terminal
_DRAWING = threading.Lock()


def is_speaker() -> bool:
    """Of torchrun's processes, only the first one prints."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_speaker():
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def stage(title: str) -> Iterator[Callable[[int, int], None]]:
    """Show that something takes time. Yields a function of the work done and the work in all."""
    if not (sys.stderr and sys.stderr.isatty() and is_speaker()):
        yield _in_lines(title) if IN_LOGS.get() else lambda done, total: None
        return
    with _DRAWING:
        task = (bars := _bars()).add_task(title, total=None)
        bars.start()
    try:
        yield lambda done, total: bars.update(task, completed=done, total=total)
    finally:
        with _DRAWING:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()


@functools.cache
def _bars() -> Any:
    """One display, for stages within stages."""
    from rich import console, progress  # which takes time

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    on_stderr = console.Console(stderr=True)
    return progress.Progress(*columns, console=on_stderr, transient=True, redirect_stdout=False)


def _in_lines(title: str) -> Callable[[int, int], None]:
    say(f"{title} ...")
    shown = 0

    def advance(done: int, total: int) -> None:
        nonlocal shown
        if shown < 4 * done // total < 4:
            shown = 4 * done // total
            say(f"{title} ... {100 * done // total}%")

    return advance
