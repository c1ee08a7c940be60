"""Data parallelism for the head: a copy in each process (DDP), or a share of it (FSDP2)."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from specdec.train.distributed import Distributed


class Parallel:
    """Processes may run different numbers of packs in a step, so each step communicates once, whatever it holds.

    That is why FSDP takes the head as one unit. Its float32 weights, gradients and moments are shared out, and the
    weights are whole during a step.
    """

    def __init__(self, objective: nn.Module, dist: Distributed) -> None:
        self.dist = dist
        self.module: Any
        if dist.sharded:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(dist.device.type, (dist.world_size,))
            self.module = fully_shard(objective, mesh=mesh, reshard_after_forward=False)
        else:
            with warnings.catch_warnings():
                # Its successor is in neither accelerate nor the oldest torch that we allow.
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                self.module = dist.accelerator.prepare(objective)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        """Around a pack's forward and backward passes. Gradients are averaged after the `last` of a step."""
        if self.dist.sharded:
            self.module.set_requires_gradient_sync(last)
            self.module.set_reshard_after_backward(last)
        with nullcontext() if last or self.dist.sharded else self.dist.accelerator.no_sync(self.module):
            yield

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Whole weights, outside a step. Every process must enter."""
        if self.dist.sharded:
            self.module.unshard()
        yield
        if self.dist.sharded:
            self.module.reshard()


def _is_shared_out(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be shared out, in which case every process must ask."""
    return tensor.full_tensor() if _is_shared_out(tensor) else tensor


def placed_like(tensor: Tensor, other: Any) -> Tensor:
    """This process's share of `tensor`, if `other` has its shape and is shared out."""
    if not _is_shared_out(other) or tensor.shape != other.shape:
        return tensor
    return torch.distributed.tensor.distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)
