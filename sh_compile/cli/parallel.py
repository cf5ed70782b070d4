"""``--tensor-parallel``: one process of those that torchrun has started."""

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
from torch.distributed.device_mesh import DeviceMesh

from ..compiler import CompileOptions, analyse
from ..integrations.loading import load_meta_model
from ..integrations.model import BudgetedModel
from ..progress import say, stage
from . import models

HEARTBEAT = 0.5  # seconds

Value = TypeVar("Value")


@contextlib.contextmanager
def joined(args: Namespace) -> Iterator[None]:
    """Be one of the ranks while the block runs."""
    if "WORLD_SIZE" not in os.environ:
        raise ValueError(
            "--tensor-parallel needs torchrun: "
            f"torchrun --nproc-per-node 2 -m sh_compile {args.command} ..."
        )
    on_gpus = models.device_of(args).type == "cuda"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timedelta(seconds=args.timeout))
    try:
        yield
    finally:
        dist.destroy_process_group()


def load_sharded(args: Namespace, settings: CompileOptions) -> BudgetedModel:
    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, models.device_of(args).type)
    model = load_meta_model(args.model, models.dtype_of(args), args.trust_remote_code)
    with stage(f"Capturing the graph, and reading a share of {args.model} on each rank"):
        lm = BudgetedModel.build(analyse(model, mesh), settings, repack=True)
    for note in lm.report.notes:
        say(note)
    return lm


def on_first_rank(read: Callable[[], str]) -> str:
    """Give all ranks, if there are several, what the first reads. The others may lack the file.

    It may wait for a user. So it keeps telling the others that it is still there.
    """
    if not dist.is_initialized():
        return read()
    result = Future[str]()

    def work() -> None:
        try:
            result.set_result(read())
        except Exception as error:
            result.set_exception(error)

    if is_first := dist.get_rank() == 0:
        threading.Thread(target=work, daemon=True).start()  # which Ctrl-C need not wait for
    text = None
    while text is None:
        with contextlib.suppress(TimeoutError):
            text = result.result(HEARTBEAT) if is_first else None
        text = from_first_rank(text)
    return text


def from_first_rank(value: Value) -> Value:
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]
