"""Messages and progress, on standard error. Nothing that is printed is read as markup."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def is_speaker() -> bool:
    """Of torchrun's processes, only the first one prints."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_speaker():
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def stage(title: str) -> Iterator[Callable[[int, int], None]]:
    """Show that something takes time. Yields a function of the work done and the work in all."""
    if not (sys.stderr.isatty() and is_speaker()):
        say(f"{title} ...")
        yield _every_quarter(title)
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
    console = Console(file=sys.stderr)
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _every_quarter(title: str) -> Callable[[int, int], None]:
    shown = 0

    def advance(done: int, total: int) -> None:
        nonlocal shown
        if shown < 4 * done // total < 4:
            shown = 4 * done // total
            say(f"{title} ... {100 * done // total}%")

    return advance
