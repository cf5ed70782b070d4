"""The processes over which a model is sharded."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..runtime import hash_tokens

Item = TypeVar("Item")


class Ranks:
    """This process's place among the ranks of a one-dimensional mesh, and their collectives."""

    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
            raise ValueError(f"mesh must be a DeviceMesh with one dimension, not {mesh!r}")
        self.group = mesh.get_group()
        self.number = mesh.get_local_rank()
        self.size = mesh.size()
        self.device = torch.empty(0, device=mesh.device_type).device

    def share_random_state(self) -> None:
        """Copy rank 0's random state to all ranks, so that equal logits give equal samples."""
        generator = torch if self.device.type == "cpu" else torch.get_device_module(self.device)
        state = generator.get_rng_state().to(self.device)
        dist.broadcast(state, dist.get_global_rank(self.group, 0), self.group)
        generator.set_rng_state(state.cpu())

    def gather(self, values: list[Item]) -> list[Item]:
        """Return the values of all ranks, one rank's after the other's."""
        gathered: list[list[Item]] = [[] for _ in range(self.size)]
        dist.all_gather_object(gathered, values, self.group)
        return [value for own in gathered for value in own]

    def agree(self, tokens: Tensor) -> bool:
        """Return whether all ranks hold the same tokens."""
        mine = hash_tokens(tokens.cpu().numpy())
        extremes = torch.tensor([mine, -mine], device=self.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        return int(extremes.sum()) == 0  # the largest hash less the smallest
