"""The sliding window, for any network in 2D or 3D."""

import itertools
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import contains, itemgetter

import numpy as np
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from torch import Tensor

from autoseg.core.volume import bounding_box
from autoseg.images.logit_stream import LogitStream
from autoseg.inference.accumulator import LogitAccumulator
from autoseg.inference.scouting import cells, cores, scout_starts
from autoseg.plans.configuration import Window
from autoseg.plans.tiles import lay_tiles, mirrorings
from autoseg.runtime.devices import is_out_of_memory
from autoseg.runtime.engines import Forward

_LOOKAHEAD_VALUES = 2**28  # past this many sums, no more rows are held for the sake of fewer scouts
_Corner = tuple[int, ...]
_Parts = Sequence[dict[int, slice]]  # of each axis, by a tile's start
_Job = tuple[_Corner, list[int]]  # a tile's corner, and its flipped axes, counted from the end


def gaussian(size: int) -> Tensor:
    """Returns a tile's weight along one axis, which trusts its centre most."""
    return torch.exp(-0.5 * ((torch.arange(size) - size // 2) / (size / 8)) ** 2)


@dataclass(frozen=True)
class SlidingWindow:
    """Takes the mean of `forwards`, each of which maps (batch, channel, *patch) to (batch, `outputs`, *patch).

    A patch of two axes runs slice by slice. Scores are summed on `device` while its memory lasts. Given
    `is_unsettled`, it goes from coarse to fine: most tiles and mirrorings run only where that holds.
    """

    forwards: Sequence[Forward]
    outputs: int
    patch: Sequence[int]
    window: Window
    batch_size: int = 1
    device: str = "cpu"
    is_unsettled: Callable[[Tensor], bool] | None = None

    @property
    def tile(self) -> tuple[int, ...]:
        return (1, *self.patch)[-3:]

    def __call__(
        self, image: Tensor, roi: np.ndarray | None = None, on_progress: Callable[[float], None] | None = None
    ) -> LogitStream:
        """Returns the logits of an image (channel, z, y, x). The tiles run when those are read.

        With a `roi`, which is not empty, only the tiles that it needs are run, and scores outside it mean nothing.
        """
        shape = tuple(image.shape[1:])
        longest = max(range(3), key=lambda axis: shape[axis] / self.tile[axis])
        return LogitStream(
            (self.outputs, *shape), lambda axis: _Sweep(self, image, roi, axis, on_progress).chunks(), longest
        )


class _Sweep:
    """One run of a window over an image, in order along an axis."""

    @torch.inference_mode()
    def __init__(
        self,
        window: SlidingWindow,
        image: Tensor,
        roi: np.ndarray | None,
        axis: int,
        on_progress: Callable[[float], None] | None,
    ) -> None:
        self._window, self._axis, self._on_progress, tile = window, axis, on_progress, window.tile
        self._corners = sorted(lay_tiles(image.shape[1:], tile, window.window.overlap, roi), key=itemgetter(axis))
        self._image, (_, *inner) = pad_nd_image(image, tile, return_slicer=True)
        self._roi = None if roi is None else pad_nd_image(roi, tile)
        shape, starts = self._image.shape[1:], [sorted(set(along)) for along in zip(*self._corners, strict=True)]
        self._weights = [_blending_weights(*along, window.device) for along in zip(shape, tile, starts, strict=True)]
        self._flips = [[n - len(window.patch) for n in axes] for axes in mirrorings(window.window.mirror_axes)]
        self._passes, self._done, self._limit = len(self._flips) * len(window.forwards), 0, window.batch_size

        # Scouts are the tiles that always run. What they leave uncovered of a ROI has logits of 0, so is unsettled.
        thinned = list(map(scout_starts, starts, tile)) if window.is_unsettled else list(starts)
        if 1.5 * window.outputs * math.prod(shape) * tile[axis] / shape[axis] > _LOOKAHEAD_VALUES:
            thinned[axis] = starts[axis]
        self._scouts = deque(c for c in self._corners if all(map(contains, thinned, c)))
        self._next_scouts = {start: thinned[axis][bisect_left(thinned[axis], start)] for start in starts[axis]}
        self._reach = tile[axis] + max(scouts - start for start, scouts in self._next_scouts.items())
        self._refines = window.is_unsettled and len(self._scouts) < len(self._corners) * len(self._flips)
        self._visited: set[_Corner] = set()
        self._cores, self._cells = list(map(cores, self._weights)), list(map(cells, starts, tile))

        sparse = roi is not None or bool(self._refines)
        self._accumulator = LogitAccumulator(
            window.outputs, shape, tuple(inner), axis, self._reach, window.device, sparse=sparse
        )
        try:
            self._image = self._image.to(window.device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise

    @torch.inference_mode()
    def chunks(self) -> Iterator[Tensor]:
        for group in _groups(self._corners, self._axis, self._accumulator.length - self._reach):
            yield from self._accumulator.drain(group[0][self._axis])
            if self._refines:
                self._refine(group)
            else:
                self._run(group, self._flips, self._window.forwards)
        yield from self._accumulator.drain(self._image.shape[self._axis + 1])

    def _refine(self, group: Sequence[_Corner]) -> None:
        """Runs the scouts that cover these tiles, then the unsettled tiles, then the nearest tiles' mirrorings.

        Every forward has its say each time, since one fold may rule out a lesion that the others find.
        """
        forwards, (plain, *mirrored) = self._window.forwards, self._flips
        due = []
        while self._scouts and self._scouts[0][self._axis] <= self._next_scouts[group[-1][self._axis]]:
            due.append(self._scouts.popleft())
        finished: set[_Corner] = set()
        while True:
            self._run(due, [plain], forwards)
            self._visited.update(due)
            if due := self._unsettled(group, self._visited, self._cores):
                continue
            if not mirrored or not (doubtful := self._unsettled(group, finished, self._cells)):
                break
            self._run(doubtful, mirrored, forwards)
            finished.update(doubtful)
        self._advance(
            sum(self._passes - (len(forwards) if c in self._visited else 0) for c in group if c not in finished)
        )

    def _unsettled(self, corners: Sequence[_Corner], but: set[_Corner], parts: _Parts) -> list[_Corner]:
        def logits_of(corner: _Corner) -> Iterator[Tensor]:
            box = tuple(along[start] for start, along in zip(corner, parts, strict=True))
            if self._roi is not None:
                within = zip(box, bounding_box(self._roi[box]), strict=True)
                box = tuple(slice(outer.start + inner.start, outer.start + inner.stop) for outer, inner in within)
            return self._accumulator.peek(box)

        assert self._window.is_unsettled
        return [c for c in corners if c not in but and any(map(self._window.is_unsettled, logits_of(c)))]

    def _run(self, corners: Sequence[_Corner], flips: Sequence[list[int]], forwards: Sequence[Forward]) -> None:
        """Adds those passes in batches. Short of memory, it moves the sums to the host, and then halves the batches."""
        pending = deque(itertools.product(_evenly(list(itertools.product(corners, flips)), self._limit), forwards))
        while pending:
            batch, forward = pending.popleft()
            if len(batch) > self._limit:
                pending.extendleft((part, forward) for part in _evenly(batch, self._limit))
                continue
            try:
                outputs = forward(self._cut(batch))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                moved, self._image = self._accumulator.move_to_host() or not self._image.is_cpu, self._image.cpu()
                if not moved:
                    if len(batch) == 1:
                        raise
                    self._limit = len(batch) // 2
                pending.appendleft((batch, forward))
                continue
            for logits, (corner, flip) in zip(outputs, batch, strict=True):
                z, y, x = (along[start] for along, start in zip(self._weights, corner, strict=True))
                logits = logits.unsqueeze(1) if len(self._window.patch) == 2 else logits
                self._accumulator.add(logits, corner, flip, (z / self._passes, y, x))
            del outputs, logits  # before the next are made
            self._advance(len(batch))

    def _advance(self, passes: int) -> None:
        self._done += passes
        if self._on_progress:
            self._on_progress(self._done / (len(self._corners) * self._passes))

    def _cut(self, batch: Sequence[_Job]) -> Tensor:
        tiles = []
        for corner, flip in batch:
            box = (slice(start, start + side) for start, side in zip(corner, self._window.tile, strict=True))
            tile = self._image[(slice(None), *box)]
            tiles.append(tile.flip(flip) if flip else tile)
        return torch.stack(tiles).view(len(tiles), len(self._image), *self._window.patch)


def _groups(corners: Sequence[_Corner], axis: int, reach: int) -> list[list[_Corner]]:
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
