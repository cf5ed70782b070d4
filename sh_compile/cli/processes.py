"""The processes that run a command: one, or with ``--tensor-parallel`` one for each rank."""

import contextlib
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

Value = TypeVar("Value")


class Processes(Protocol):
    """Keeps all processes on the same input."""

    def broadcast(self, value: Value) -> Value:
        """Return the first process's value in every process."""

    def read_input(self, read: Callable[[], str]) -> str:
        """Call ``read`` in the first process, and return its text in all. It may take long."""


class SingleProcess:
    """``Processes`` for a command that runs alone, and has nothing to share."""

    def broadcast(self, value: Value) -> Value:
        return value

    def read_input(self, read: Callable[[], str]) -> str:
        return read()


def join_processes(args: Namespace) -> AbstractContextManager[Processes]:
    """Be one of the command's processes while the block runs."""
    if not args.tensor_parallel:
        return contextlib.nullcontext(SingleProcess())
    from .tensor_parallel import join_ranks  # which imports torch

    return join_ranks(args)
