"""The sliding window, for any network in 2D or 3D."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.plans.tiles import lay_tiles, mirrorings

Forward = Callable[[Tensor], Tensor]


def gaussian(size: int) -> Tensor:
    """A tile's weight along one axis, which trusts its centre most."""
    return torch.exp(-0.5 * ((torch.arange(size) - size // 2) / (size / 8)) ** 2)


def sliding_window(
    forward: Forward,
    image: Tensor,
    patch: Sequence[int],
    *,
    overlap: float = 0.5,
    mirror_axes: Sequence[int] = (),
    batch_size: int = 1,
    region: np.ndarray | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> Tensor:
    """Scores (output, z, y, x) of an image (channel, z, y, x). A patch of two axes runs slice by slice.

    `forward` maps (batch, channel, *patch) to (batch, output, *patch), on whichever device it likes. With a
    `region`, which is not empty, only the tiles that it needs are run, and scores outside it mean nothing.
    """
    tile = (1, *patch)[-3:]
    shape = image.shape[1:]
    corners = lay_tiles(shape, tile, overlap, region)
    missing = [max(0, side - size) for side, size in zip(tile, shape, strict=True)]
    if any(missing):
        image = functional.pad(image, [n for gap in reversed(missing) for n in (gap // 2, gap - gap // 2)])
    starts = [sorted(set(axis)) for axis in zip(*corners, strict=True)]
    shares = [_shares(*axis) for axis in zip(image.shape[1:], tile, starts, strict=True)]
    flips = [[axis - len(patch) for axis in axes] for axes in mirrorings(mirror_axes)]
    jobs = list(itertools.product(corners, flips))

    def box(corner: Sequence[int]) -> tuple[slice, ...]:
        return (slice(None), *(slice(start, start + side) for start, side in zip(corner, tile, strict=True)))

    scores = torch.empty(0)
    total = None if region is None else torch.zeros(1, *image.shape[1:])
    count = math.ceil(len(jobs) / batch_size)
    for number in range(count):
        batch = jobs[number * len(jobs) // count : (number + 1) * len(jobs) // count]
        tiles = torch.stack([image[box(corner)].flip(flip) for corner, flip in batch])
        outputs = forward(tiles.view(*tiles.shape[:2], *patch)).cpu()
        if number == 0:
            scores = torch.zeros(outputs.shape[1], *image.shape[1:])
        for (corner, flip), output in zip(batch, outputs, strict=True):
            z, y, x = (share[start] for share, start in zip(shares, corner, strict=True))
            weight = (z / len(flips))[:, None, None] * y[:, None] * x
            scores[box(corner)].addcmul_(output.flip(flip).reshape(-1, *tile), weight)
            if total is not None:
                total[box(corner)] += weight
        if on_progress:
            on_progress((number + 1) / count)
    if total is not None:
        scores /= total.clamp_(min=1e-20)
    return scores[(slice(None), *(slice(gap // 2, gap // 2 + n) for gap, n in zip(missing, shape, strict=True)))]


def _shares(size: int, side: int, starts: Sequence[int]) -> dict[int, Tensor]:
    """Each tile's part of the total weight along an axis. A full grid of tiles then needs no 3D total."""
    weight = gaussian(side)
    total = torch.zeros(size)
    for start in starts:
        total[start : start + side] += weight
    return {start: weight / total[start : start + side] for start in starts}
