"""``--tensor-parallel``: the command runs in each of the processes that torchrun has started."""

import contextlib
import os
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ..loading.with_torch import checked_device

HEARTBEAT = 0.5  # seconds

Value = TypeVar("Value")


class AllRanks:
    """``Processes`` over torch.distributed's default process group."""

    def broadcast(self, value: Value) -> Value:
        box = [value]
        dist.broadcast_object_list(box)
        return box[0]

    def read_input(self, read: Callable[[], str]) -> str:
        """The first rank may wait for a user, so it keeps telling the others that it is there."""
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
                with contextlib.suppress(TimeoutError):
                    text = result.result(HEARTBEAT)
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
