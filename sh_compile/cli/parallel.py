"""``--tensor-parallel``: one process of those that torchrun has started."""

from __future__ import annotations

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..compiler import analyse
from ..hf.loading import load_meta_model
from ..hf.model import BudgetedModel
from . import models
from .display import say, stage


@contextlib.contextmanager
def load_sharded(args: Namespace) -> Iterator[BudgetedModel]:
    settings, device = models.settings_of(args), models.device_of(args)
    if "WORLD_SIZE" not in os.environ:
        raise ValueError(
            "--tensor-parallel needs torchrun: torchrun --nproc-per-node 2 -m sh_compile generate ..."
        )
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=args.timeout))
    try:
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        model = load_meta_model(args.model, models.dtype_of(args), args.trust_remote_code)
        with stage(f"Capturing the graph, and reading a share of {args.model} on each rank"):
            program = analyse(model, mesh)
            program.repack()
            lm = program.build(settings)
        del program
        for note in lm.report.notes:
            say(note)
        yield lm
    finally:
        dist.destroy_process_group()


def from_first_rank(text: str | None) -> str | None:
    """The ranks share one standard input, so only the first may read it."""
    box = [text]
    dist.broadcast_object_list(box)
    return box[0]
