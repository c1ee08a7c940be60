"""The processes of a run, and how they share work."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs
from accelerate.utils import gather_object
from torch import Tensor

from specdec.errors import SpecdecError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = timedelta(days=1)
"""How long a process waits for the others, which may still be writing a whole shard of answers."""


class Distributed:
    def __init__(self, cpu: bool = False) -> None:
        self.accelerator = accelerator = Accelerator(
            # Unless told that it is on CPUs, accelerate leaves each launched process on its own.
            cpu=cpu or not torch.accelerator.is_available(),
            # The loop casts by the target's type, and accumulates by tokens.
            mixed_precision="no",
            gradient_accumulation_steps=1,
            kwargs_handlers=[
                InitProcessGroupKwargs(timeout=PATIENCE),
                DistributedDataParallelKwargs(broadcast_buffers=False),
            ],
        )
        self.rank, self.world_size = accelerator.process_index, accelerator.num_processes
        self.is_main: bool = accelerator.is_main_process
        self.device: torch.device = accelerator.device
        # From the launcher's settings, since accelerate's own state leaves FSDP out on CPUs.
        fsdp = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        if accelerator.distributed_type == DistributedType.DEEPSPEED or (fsdp and os.getenv("FSDP_VERSION") != "2"):
            raise SpecdecError("specdec trains with DDP or FSDP2. Set fsdp_version: 2, or launch without sharding.")
        self.sharded = fsdp and self.world_size > 1
        if self.world_size > 1 and self.is_main:
            log.info("%d processes with %s.", self.world_size, "FSDP2" if self.sharded else "DDP")
        if not self.is_main:
            logging.getLogger("specdec").setLevel(logging.ERROR)

    def shard(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.world_size]

    def all_gather(self, items: list[T]) -> list[T]:
        """Every process's items, in the order of the processes."""
        return gather_object(items)

    def all_reduce(self, values: Tensor) -> Tensor:
        return values if self.world_size == 1 else self.accelerator.reduce(values.to(self.device), "sum")

    def barrier(self) -> None:
        self.accelerator.wait_for_everyone()

    def target_devices(self, gpus: int) -> str:
        """This process's device, then any further GPUs of its node that its copy of the target may spread over."""
        if gpus == 1:
            return str(self.device) if self.device.type == "cuda" else self.device.type
        processes, present = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if self.device.type != "cuda" or gpus * processes > present:
            raise SpecdecError(
                f"target.gpus is {gpus}, so {processes} processes need {gpus * processes} GPUs on this node, and it "
                f"offers {present if self.device.type == 'cuda' else 0}. Launch fewer processes, or lower target.gpus."
            )
        return ",".join(f"cuda:{self.accelerator.local_process_index + step * processes}" for step in range(gpus))

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.world_size == 1 or not (
                isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()
            ):
                raise
            raise SpecdecError(
                f"Another process of this run has ended ({first_line(error)}). Its output says why; rerun to resume."
            ) from error
        self.barrier()
        self.accelerator.end_training()
