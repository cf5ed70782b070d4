"""Messages and progress, on standard error. Nothing that is printed is read as markup."""

import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Whether to print progress as lines where there is no terminal, as the command line does.
IN_LOGS = contextvars.ContextVar("IN_LOGS", default=False)
_DRAWING = threading.Lock()
LONG_WAIT = 2.0  # seconds
LONG_TEXT = 4096  # tokens, which take seconds on a CPU even for a small model


def is_speaker() -> bool:
    """Return whether this process prints. Of torchrun's processes, only the first does."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print a message on standard error."""
    if is_speaker():
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def stage(title: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar while the block runs.

    Yields ``advance(done, total)``, which moves the bar.
    """
    if not (sys.stderr and sys.stderr.isatty() and is_speaker()):
        if IN_LOGS.get():
            yield _in_lines(title)
        else:
            with _named_if_slow(title) if _is_notebook() else contextlib.nullcontext():
                yield ignore_progress
        return
    with _DRAWING:
        bars = _bars()
        task = bars.add_task(title, total=None)
        bars.start()
    try:
        yield lambda done, total: bars.update(task, completed=done, total=total)
    finally:
        with _DRAWING:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()


@contextlib.contextmanager
def prefilling(tokens: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar while a long text is prefilled, and none for a short one.

    Yields a function that takes the number of tokens that are still to come.
    """
    if tokens < LONG_TEXT:
        yield lambda rest: None
        return
    with stage(f"Prefilling {tokens} tokens") as advance:
        yield lambda rest: advance(tokens - rest, tokens)


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


@contextlib.contextmanager
def _named_if_slow(title: str) -> Iterator[None]:
    """Print a line if the block is still running after ``LONG_WAIT``. No bar can be drawn."""
    timer = threading.Timer(LONG_WAIT, say, [f"{title} ..."])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def ignore_progress(done: int, total: int) -> None:
    pass


@functools.cache
def _bars() -> Any:
    """Return the process's one progress display, which nested stages share."""
    from rich import console, progress  # imported late, because it is slow to import

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    on_stderr = console.Console(stderr=True)
    return progress.Progress(*columns, console=on_stderr, transient=True, redirect_stdout=False)


def _in_lines(title: str) -> Callable[[int, int], None]:
    """Report progress as a line for each quarter of the work, for logs."""
    say(f"{title} ...")
    shown = 0

    def advance(done: int, total: int) -> None:
        nonlocal shown
        if shown < 4 * done // total < 4:
            shown = 4 * done // total
            say(f"{title} ... {100 * done // total}%")

    return advance
