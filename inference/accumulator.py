"""The sum of a sliding window's weighted tiles, for only the rows that its tiles can still reach."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autoseg.core.volume import Box
from autoseg.runtime.devices import is_out_of_memory

_WHOLE_VALUES = 2**25  # up to this many, more rows are held than a tile has, so that batches can span them
_SINGLE_VALUES = 2**29  # past this many, they are summed in half precision, as nnU-Net always does
_PART_VALUES = 2**21  # that are added or handed on at once
_MANY_OUTPUTS = 16  # from here it pays to keep them last, as the networks do


class LogitAccumulator:
    """A ring of rows along `axis` of a volume. If `sparse`, tiles are missing and the weights do not sum to 1.

    It then keeps their running mean, which half precision holds even where all the weights are tiny.
    """

    def __init__(
        self, outputs: int, shape: Sequence[int], inner: Box, axis: int, side: int, device: str, *, sparse: bool
    ) -> None:
        """`side` is a tile's along the axis, and `inner` the part of the volume that is not padding."""
        self._axis, self._inner, self._drained = axis, inner, 0
        self._row_values = outputs * math.prod(shape) // shape[axis]
        self.length = min(shape[axis], max(side, _WHOLE_VALUES // self._row_values))
        shape = (*shape[:axis], self.length, *shape[axis + 1 :])
        dtype = torch.float32 if self.length * self._row_values <= _SINGLE_VALUES else torch.float16

        def zeros(device: str) -> list[Tensor]:
            sums = torch.zeros(outputs * math.prod(shape), dtype=dtype, device=device)
            sums = sums.view(*shape, -1).movedim(-1, 0) if outputs >= _MANY_OUTPUTS else sums.view(-1, *shape)
            return [sums, torch.zeros(1, *shape, device=device)] if sparse else [sums]

        try:
            self._rings = zeros(device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._rings = zeros("cpu")

    def move_to_host(self) -> bool:
        """Moves the sums to the CPU, and returns whether that freed any memory on a device."""
        moved = not self._rings[0].is_cpu
        self._rings = [ring.cpu() for ring in self._rings]
        return moved

    def _parts(self, start: int, stop: int, row_values: int) -> Iterator[tuple[int, int]]:
        """Yields those rows in short runs, none of which passes the ring's end."""
        while start < stop:
            count = min(stop - start, max(1, _PART_VALUES // row_values), self.length - start % self.length)
            yield start, count
            start += count

    def add(self, tile: Tensor, corner: Sequence[int], flips: list[int], weights: Sequence[Tensor]) -> None:
        """Adds (output, z, y, x), flipped back along those negative axes, under the product of each axis's weights."""
        axis, device, side = self._axis, self._rings[0].device, tile.shape[self._axis + 1]
        for start, count in self._parts(corner[axis], corner[axis] + side, tile.numel() // side):
            first = start - corner[axis]
            part = tile.narrow(axis + 1, side - first - count if axis - 3 in flips else first, count).to(device)
            z, y, x = ((w[first : first + count] if n == axis else w).to(device) for n, w in enumerate(weights))
            weight = z[:, None, None] * y[:, None] * x
            place = [start % self.length if n == axis else edge for n, edge in enumerate(corner)]
            box = (slice(None), *(slice(edge, edge + size) for edge, size in zip(place, weight.shape, strict=True)))
            part, (logits, *total) = part.flip(flips) if flips else part, (ring[box] for ring in self._rings)
            if total:
                logits.lerp_(part.to(logits.dtype), weight.div(total[0].add_(weight)).to(logits.dtype))
            else:
                logits.addcmul_(part, weight)

    def peek(self, box: Box) -> Iterator[Tensor]:
        """Yields the logits so far in a box of the rows that are held, a few rows at a time."""
        axis, rows = self._axis, box[self._axis]
        for start, count in self._parts(rows.start, rows.stop, self._row_values):
            held = slice(start % self.length, start % self.length + count)
            yield self._rings[0][(slice(None), *box[:axis], held, *box[axis + 1 :])]

    def drain(self, stop: int) -> Iterator[Tensor]:
        """Yields the rows before `stop`, which no tile will reach any more, and makes room."""
        axis, inner = self._axis, self._inner[self._axis]
        for start, count in self._parts(self._drained, stop, self._row_values):
            rows = [ring.narrow(axis + 1, start % self.length, count) for ring in self._rings]
            chunk = rows[0].to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
            for row in rows:
                row.zero_()
            kept = slice(max(inner.start - start, 0), max(inner.stop - start, 0))
            if (chunk := chunk[(slice(None), *self._inner[:axis], kept, *self._inner[axis + 1 :])]).numel():
                yield chunk
        self._drained = stop
