"""The processes that torchrun has started for one training. Without it, the world has one process."""

import atexit
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from autoseg.core.errors import AutosegError
from autoseg.core.parallel import cores

_PATIENCE = timedelta(hours=1)
_WAITING = timedelta(days=7)  # while rank 0 preprocesses and validates
_PARTING_SECONDS = 0.3


@dataclass(frozen=True)
class DistributedContext:
    """Every method but `shard` must be called by all processes, in the same order."""

    rank: int = 0
    world_size: int = 1
    control_group: Any = None  # the process group that broadcasts go through

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, batch: int) -> slice:
        """Returns this process's samples of a batch."""
        return slice(self.rank * batch // self.world_size, (self.rank + 1) * batch // self.world_size)

    def all_reduce_sum(self, local: Tensor) -> Tensor:
        """Returns the sum over all processes. Its gradient is right once DDP has averaged it."""
        if self.world_size == 1:
            return local
        distributed.all_reduce(total := local.detach().clone())
        return total + self.world_size * (local - local.detach())

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        """Returns each value's maximum. They travel between the hosts, so no GPU has to wait for them."""
        if self.world_size == 1:
            return list(values)
        distributed.all_reduce(greatest := torch.tensor(values, dtype=torch.float64), distributed.ReduceOp.MAX)
        return greatest.tolist()

    def broadcast(self, message: bytes = b"") -> bytes:
        """Returns the message of rank 0."""
        if self.world_size == 1:
            return message
        distributed.broadcast(length := torch.tensor([len(message)]), 0, self.control_group)
        if content := bytearray(message or int(length)):
            distributed.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0, self.control_group)
        return bytes(content)


SINGLE_PROCESS = DistributedContext()


def launched() -> DistributedContext:
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        return DistributedContext(int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1)))
    return SINGLE_PROCESS


@contextmanager
def join(kind: str) -> Iterator[DistributedContext]:
    """Joins the process group. At the end rank 0 dismisses the others, with an empty broadcast."""
    if (dist := launched()).world_size == 1:
        yield dist
        return
    atexit.unregister(_leave)
    try:
        if not distributed.is_initialized():
            _connect(kind)
        yield (dist := replace(dist, control_group=distributed.new_group(backend="gloo", timeout=_WAITING)))
        if dist.is_main:
            dist.broadcast()
        # Gloo's threads must let go of the last tensors while Python still runs, or the process aborts at its exit.
        distributed.barrier(dist.control_group)
    except RuntimeError as error:
        # Gloo has no exception class of its own for this.
        if isinstance(error, distributed.DistError) or "Connection" in str(error):
            raise AutosegError(
                f"Process {dist.rank} lost touch with the others: {error}\nThe same command resumes."
            ) from error
        raise
    # Only after a clean end: it would wait for ever on processes that are still in a step.
    atexit.register(_leave)


def _leave() -> None:
    """Gloo's threads free the barrier's work after it has returned. They need the GIL for that, so this lets it go."""
    distributed.destroy_process_group()
    time.sleep(_PARTING_SECONDS)


def _connect(kind: str) -> None:
    if kind == "mps":
        raise AutosegError("torchrun cannot share an mps device. Run `autoseg train` by itself.")
    if kind == "cuda":
        if (local := int(os.environ.get("LOCAL_RANK", 0))) >= torch.cuda.device_count():
            raise AutosegError(f"This machine has {torch.cuda.device_count()} GPUs. Lower --nproc-per-node.")
        torch.cuda.set_device(local)
    if os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default, which would leave most cores idle
        torch.set_num_threads(max(1, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", cores()))))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo", timeout=_PATIENCE)
