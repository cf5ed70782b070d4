"""What runs the model for a command: a Session where that will do, and otherwise torch."""

import contextlib
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..generation import Tokenizer
from ..runtime import Engine
from .conversation import Write
from .session_host import SessionHost


class Host(Protocol):
    def share(self, read: Callable[[], str]) -> str:
        """Input, for every process that takes part. It may be long in coming."""

    def broadcast(self, value: Any) -> Any:
        """The first process's value."""

    def tokenizer(self) -> Tokenizer: ...

    def engine(self) -> Engine: ...

    def generation_config(self) -> dict[str, Any]: ...

    def writer(self) -> Write: ...


def open_host(args: Namespace) -> AbstractContextManager[Host]:
    if SessionHost.suits(args):
        return contextlib.nullcontext(SessionHost(args))
    from .torch_host import torch_host  # which takes seconds

    return torch_host(args)
