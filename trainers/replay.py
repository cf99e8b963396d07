"""Steps recorded as CUDA graphs. A small network's kernels take a GPU less time than Python needs to launch them."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from autoseg.trainers.loss import Batch
from autoseg.trainers.tensors import tensors_of, with_each_tensor

_PLAIN_STEPS = 3  # before a recording: cuDNN chooses its algorithms in them, and torch.compile compiles
_MOST_MEMORY = 0.4  # of the card. A graph keeps its step's memory, so validation needs its own beside it.

Learn = Callable[[Batch, float | Tensor], Tensor]  # from a batch and a learning rate to the loss


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    batch: Batch
    loss: Tensor


class Replayer:
    """Runs a step that does the same whatever its tensors hold, and that never waits for the GPU."""

    def __init__(self) -> None:
        self._rate = torch.zeros((), device="cuda")
        self._plain_steps = Counter[Hashable]()
        self._recordings: dict[Hashable, _Recording | None] = {}

    def __call__(self, learn: Learn, batch: Batch, rate: float, variant: Hashable = None) -> Tensor:
        """`variant` stands for whatever else has changed what `learn` does."""
        key = variant, *((name, part.shape) for name, part in tensors_of(batch).items())
        if self._plain_steps[key] < _PLAIN_STEPS:
            self._plain_steps[key] += 1
            torch.cuda.reset_peak_memory_stats()
            return learn(batch, rate)
        if key not in self._recordings:
            self._recordings[key] = self._record(learn, batch) if _has_room() else None
        if not (recording := self._recordings[key]):
            return learn(batch, rate)
        for name, part in tensors_of(batch).items():
            getattr(recording.batch, name).copy_(part)
        self._rate.fill_(rate)
        recording.graph.replay()
        return recording.loss.clone()

    def _record(self, learn: Learn, batch: Batch) -> _Recording:
        batch, graph = with_each_tensor(batch, Tensor.clone), torch.cuda.CUDAGraph()
        pool = next((other.graph.pool() for other in self._recordings.values() if other), None)
        # Other threads go on pinning patches and writing checkpoints.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            return _Recording(graph, batch, learn(batch, self._rate))


def _has_room() -> bool:
    free, _ = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() < _MOST_MEMORY * (free + torch.cuda.memory_reserved())
