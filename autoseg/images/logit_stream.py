"""A network's scores, made slab by slab, so that classes x voxels need never be held whole."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitStream:
    """Logits (output, z, y, x) that each call of `chunks` makes anew, in order along one of z, y and x."""

    shape: tuple[int, ...]
    chunks: Callable[[int], Iterator[Tensor]]
    axis: int = 0  # the one that takes the least memory

    @staticmethod
    def of(whole: Tensor) -> "LogitStream":
        return LogitStream(tuple(whole.shape), lambda axis: iter(whole.split(16, axis + 1)))

    def whole(self) -> Tensor:
        return torch.cat(list(self.chunks(self.axis)), self.axis + 1)

    def map(self, function: Callable[[Tensor], Tensor]) -> "LogitStream":
        """Applies a function that works on each voxel's scores by themselves."""
        return replace(self, chunks=lambda axis: map(function, self.chunks(axis)))

    def permute(self, order: Sequence[int]) -> "LogitStream":
        dims = (0, *(axis + 1 for axis in order))
        return LogitStream(
            tuple(self.shape[dim] for dim in dims),
            lambda axis: (chunk.permute(dims) for chunk in self.chunks(order[axis])),
            order.index(self.axis),
        )


class StreamReader:
    """Reads boxes of a stream, which must be asked for in order along z. What lies before a box is forgotten."""

    def __init__(self, scores: LogitStream) -> None:
        self._chunks, self._held, self._end = scores.chunks(0), deque[tuple[int, Tensor]](), 0

    def __getitem__(self, box: Sequence[slice]) -> Tensor:
        rows, *plane = box
        while self._end < rows.stop:
            self._held.append((self._end, chunk := next(self._chunks)))
            self._end += chunk.shape[1]
        while len(self._held) > 1 and self._held[1][0] <= rows.start:
            self._held.popleft()
        parts = [
            chunk[(slice(None), slice(max(rows.start - start, 0), rows.stop - start), *plane)]
            for start, chunk in self._held
            if start < rows.stop
        ]
        return torch.cat(parts, 1)
