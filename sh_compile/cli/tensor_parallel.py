"""``--tensor-parallel``: the command runs in each of the processes that torchrun has started."""

import contextlib
import os
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ..loading.with_torch import checked_device

HEARTBEAT = 0.5  # seconds between broadcasts, while the first rank waits for input

Value = TypeVar("Value")


class AllRanks:
    """Keeps all ranks of torch.distributed's default process group on the same input.

    It implements the protocol ``Processes`` of ``processes.py``.
    """

    def broadcast(self, value: Value) -> Value:
        """Return the first rank's value on every rank."""
        box = [value]
        dist.broadcast_object_list(box)
        return box[0]

    def read_input(self, read: Callable[[], str]) -> str:
        """Call ``read`` on the first rank, and return its text on every rank.

        A user may take longer to type than the process group's timeout allows for a broadcast. So
        the first rank broadcasts None at each heartbeat, until it has the text.
        """
        is_first = dist.get_rank() == 0
        result = Future[str]()

        def read_into_result() -> None:
            try:
                result.set_result(read())
            except Exception as error:
                result.set_exception(error)

        if is_first:  # in a daemon thread, which Ctrl-C need not wait for
            threading.Thread(target=read_into_result, daemon=True).start()
        text = None
        while text is None:
            if is_first:
                wait([result], timeout=HEARTBEAT)
                if result.done():
                    text = result.result()
            text = self.broadcast(text)
        return text


@contextlib.contextmanager
def join_ranks(args: Namespace) -> Iterator[AllRanks]:
    """Be a rank of torchrun's process group while the block runs."""
    if "WORLD_SIZE" not in os.environ:
        raise ValueError(
            "--tensor-parallel needs torchrun: "
            f"torchrun --nproc-per-node 2 -m sh_compile {args.command} ..."
        )
    on_gpus = checked_device(args.device).type == "cuda"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timedelta(seconds=args.timeout))
    try:
        yield AllRanks()
    finally:
        dist.destroy_process_group()
