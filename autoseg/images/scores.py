"""A network's scores, made slab by slab, so that classes x voxels need never be held whole."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """(output, z, y, x). Each call of `slabs` makes them anew, in order along one of z, y and x."""

    shape: tuple[int, ...]
    slabs: Callable[[int], Iterator[Tensor]]
    axis: int = 0  # the one that takes the least memory

    @staticmethod
    def of(whole: Tensor) -> "Scores":
        return Scores(tuple(whole.shape), lambda axis: iter(whole.split(16, axis + 1)))

    def whole(self) -> Tensor:
        return torch.cat(list(self.slabs(self.axis)), self.axis + 1)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Scores":
        """`function` works on each voxel's scores by themselves."""
        return replace(self, slabs=lambda axis: map(function, self.slabs(axis)))

    def permute(self, order: Sequence[int]) -> "Scores":
        dims = (0, *(axis + 1 for axis in order))
        return Scores(
            tuple(self.shape[dim] for dim in dims),
            lambda axis: (slab.permute(dims) for slab in self.slabs(order[axis])),
            order.index(self.axis),
        )


class Reader:
    """Boxes of scores that are asked for in order along z. What lies before a box is forgotten."""

    def __init__(self, scores: Scores) -> None:
        self._slabs, self._held, self._end = scores.slabs(0), deque[tuple[int, Tensor]](), 0

    def __getitem__(self, box: Sequence[slice]) -> Tensor:
        rows, *plane = box
        while self._end < rows.stop:
            self._held.append((self._end, slab := next(self._slabs)))
            self._end += slab.shape[1]
        while len(self._held) > 1 and self._held[1][0] <= rows.start:
            self._held.popleft()
        parts = [
            slab[(slice(None), slice(max(rows.start - start, 0), rows.stop - start), *plane)]
            for start, slab in self._held
            if start < rows.stop
        ]
        return torch.cat(parts, 1)
