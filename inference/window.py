"""The sliding window, for any network in 2D or 3D."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from torch import Tensor

from autoseg.images.logit_stream import LogitStream
from autoseg.inference.accumulator import LogitAccumulator
from autoseg.plans.configuration import Window
from autoseg.plans.tiles import lay_tiles, mirrorings
from autoseg.runtime.engines import Forward

_Job = tuple[tuple[int, ...], list[int]]  # a tile's corner, and its flipped axes, counted from the end


def gaussian(size: int) -> Tensor:
    """Returns a tile's weight along one axis, which trusts its centre most."""
    return torch.exp(-0.5 * ((torch.arange(size) - size // 2) / (size / 8)) ** 2)


@dataclass(frozen=True)
class SlidingWindow:
    """Takes the mean of `forwards`, each of which maps (batch, channel, *patch) to (batch, `outputs`, *patch).

    A patch of two axes runs slice by slice. Scores are summed on `device` while its memory lasts.
    """

    forwards: Sequence[Forward]
    outputs: int
    patch: Sequence[int]
    window: Window
    batch_size: int = 1
    device: str = "cpu"

    @property
    def _tile(self) -> tuple[int, ...]:
        return (1, *self.patch)[-3:]

    def __call__(
        self, image: Tensor, roi: np.ndarray | None = None, on_progress: Callable[[float], None] | None = None
    ) -> LogitStream:
        """Returns the logits of an image (channel, z, y, x). The tiles run when those are read.

        With a `roi`, which is not empty, only the tiles that it needs are run, and scores outside it mean nothing.
        """
        shape = tuple(image.shape[1:])
        longest = max(range(3), key=lambda axis: shape[axis] / self._tile[axis])
        return LogitStream((self.outputs, *shape), lambda axis: self._chunks(image, roi, axis, on_progress), longest)

    @torch.inference_mode()
    def _chunks(
        self, image: Tensor, roi: np.ndarray | None, axis: int, on_progress: Callable[[float], None] | None
    ) -> Iterator[Tensor]:
        tile = self._tile
        corners = sorted(lay_tiles(image.shape[1:], tile, self.window.overlap, roi), key=lambda corner: corner[axis])
        image, (_, *inner) = pad_nd_image(image, tile, return_slicer=True)
        starts = [sorted(set(along)) for along in zip(*corners, strict=True)]
        weights = [_blending_weights(*along, self.device) for along in zip(image.shape[1:], tile, starts, strict=True)]
        flips = [[flipped - len(self.patch) for flipped in axes] for axes in mirrorings(self.window.mirror_axes)]
        accumulator = LogitAccumulator(
            self.outputs, image.shape[1:], tuple(inner), axis, tile[axis], self.device, sparse=roi is not None
        )
        with suppress(torch.OutOfMemoryError):
            image = image.to(self.device)
        passes, done, limit = len(flips) * len(self.forwards), 0, self.batch_size

        for group in _groups(corners, axis, accumulator.length - tile[axis]):
            yield from accumulator.drain(group[0][axis])
            pending = deque(itertools.product(_evenly(list(itertools.product(group, flips)), limit), self.forwards))
            while pending:
                batch, forward = pending.popleft()
                if len(batch) > limit:
                    pending.extendleft((part, forward) for part in _evenly(batch, limit))
                    continue
                try:
                    outputs = forward(self._cut(image, batch))
                except torch.OutOfMemoryError:
                    moved, image = accumulator.move_to_host() or not image.is_cpu, image.cpu()
                    if not moved:
                        if len(batch) == 1:
                            raise
                        limit = len(batch) // 2
                    pending.appendleft((batch, forward))
                    continue
                for number, (corner, flip) in enumerate(batch):
                    z, y, x = (along[start] for along, start in zip(weights, corner, strict=True))
                    logits = outputs[number].unsqueeze(1) if len(self.patch) == 2 else outputs[number]
                    accumulator.add(logits, corner, flip, (z / passes, y, x))
                del outputs, logits  # before the next are made
                done += len(batch)
                if on_progress:
                    on_progress(done / (len(corners) * passes))
        yield from accumulator.drain(image.shape[axis + 1])

    def _cut(self, image: Tensor, batch: Sequence[_Job]) -> Tensor:
        tiles = []
        for corner, flip in batch:
            box = (slice(start, start + side) for start, side in zip(corner, self._tile, strict=True))
            tile = image[(slice(None), *box)]
            tiles.append(tile.flip(flip) if flip else tile)
        return torch.stack(tiles).view(len(tiles), len(image), *self.patch)


def _groups(corners: Sequence[tuple[int, ...]], axis: int, reach: int) -> list[list[tuple[int, ...]]]:
    """Splits the sorted corners into runs that span at most `reach` along the axis."""
    groups = [[corners[0]]]
    for corner in corners[1:]:
        if corner[axis] - groups[-1][0][axis] > reach:
            groups.append([])
        groups[-1].append(corner)
    return groups


def _evenly(jobs: Sequence[_Job], most: int) -> list[Sequence[_Job]]:
    count = math.ceil(len(jobs) / most)
    return [jobs[number * len(jobs) // count : (number + 1) * len(jobs) // count] for number in range(count)]


def _blending_weights(size: int, side: int, starts: Sequence[int], device: str) -> dict[int, Tensor]:
    """Returns each tile's part of the total weight along an axis, so that a full grid of tiles needs no 3D total."""
    weight = gaussian(side)
    total = torch.zeros(size)
    for start in starts:
        total[start : start + side] += weight
    return {start: (weight / total[start : start + side]).to(device) for start in starts}
