"""A transposed convolution and the convolution after it as one, which takes about half of their operations.

Each voxel of the result draws on a few coarse voxels, by a kernel that depends on its phase: its place within the
stride. So it is a plain convolution on the coarse grid with a set of outputs for each phase, and any engine can run it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.runtime.convolutions import Convolution


class Upsampling:
    def __init__(
        self, up: Any, weight: Tensor, dtype: torch.dtype, build: Callable[[Tensor, Sequence[int]], Convolution]
    ) -> None:
        ndim = weight.ndim - 2
        self._stride, self._padding = up.stride, [size // 2 for size in weight.shape[2:]]
        flipped = weight.transpose(0, 1).flip(list(range(2, ndim + 2)))
        transposed = getattr(functional, f"conv_transpose{ndim}d")(up.weight, flipped)
        # Along each axis, the first fine voxel's place among the phases of all the outputs. Where that would be before
        # the first, as with a kernel of 5 and a stride of 3, zeros in front of the kernel move it there.
        axes = zip(self._padding, transposed.shape[2:], up.stride, strict=True)
        origins = [side - (size - 1) // step // 2 * step for side, size, step in axes]
        transposed = functional.pad(transposed, [side for origin in origins[::-1] for side in (max(-origin, 0), 0)])
        self._origins = [max(origin, 0) for origin in origins]
        self._convolution = build(_by_phase(transposed, up.stride), [1] * ndim)
        self._edges = cache(partial(_edges, up.bias, weight, dtype))

    def add_to(self, y: Tensor, x: Tensor, rows: slice) -> None:
        """Adds those rows of the result for the coarse `x` to `y`, which holds just them."""
        first, last = (divmod(self._origins[0] + row, self._stride[0]) for row in (rows.start, rows.stop - 1))
        phases = self._convolution(x, slice(first[0], last[0] + 1)).movedim(1, -1).unflatten(-1, (*self._stride, -1))
        ndim, y = len(self._stride), y.movedim(1, -1)
        interleaved = phases.permute(0, *np.ravel([range(1, ndim + 1), range(ndim + 1, 2 * ndim + 1)], "F"), -1)
        fine = interleaved.reshape(len(y), *np.multiply(phases.shape[1 : ndim + 1], self._stride), -1)
        starts = [first[1], *self._origins[1:]]
        y.add_(fine[(slice(None), *map(slice, starts, np.add(starts, y.shape[1:-1])))])
        self._mend_edges(y, x, rows)

    def _mend_edges(self, y: Tensor, x: Tensor, rows: slice) -> None:
        # Along each axis: the part of the slab that is near the first edge, inside, and near the last edge.
        sizes, offsets = [n * s for n, s in zip(x.shape[2:], self._stride, strict=True)], [rows.start, 0, 0]
        cuts = [
            (*range(side + 1), *range(size - side, size + 1)) if size > 2 * side else range(size + 1)
            for size, side in zip(sizes, self._padding, strict=True)
        ]
        zones = [
            [slice(max(a - offset, 0), max(b - offset, 0)) for a, b in itertools.pairwise(axis)]
            for axis, offset in zip(cuts, offsets, strict=False)
        ]
        for zone, difference in self._edges(tuple(map(len, zones))).items():
            y[(slice(None), *(axis[number] for axis, number in zip(zones, zone, strict=True)))].add_(difference)


def _edges(bias: Tensor, weight: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> dict[tuple[int, ...], Tensor]:
    """Returns what the bias between the two convolutions adds in each zone, beyond what it adds in the middle one.

    It adds a constant, which the norm removes, but for the edges, where taps are missing.
    """
    constant = bias.view(1, -1, *[1] * len(shape)).expand(1, -1, *shape)
    added = getattr(functional, f"conv{len(shape)}d")(constant, weight, padding="same")[0].movedim(0, -1)
    middle = tuple(size // 2 for size in shape)
    return {zone: (added[zone] - added[middle]).to(dtype) for zone in np.ndindex(*shape) if zone != middle}


def _by_phase(transposed: Tensor, stride: Sequence[int]) -> Tensor:
    """Returns a transposed convolution's kernels as those of a plain one, whose outputs are (*phase, channel)."""
    ndim, sizes = len(stride), transposed.shape[2:]
    taps = [math.ceil(size / step) for size, step in zip(sizes, stride, strict=True)]
    padding = [side for size, step in zip(sizes[::-1], stride[::-1], strict=True) for side in (0, -size % step)]
    split = functional.pad(transposed, padding).reshape(*transposed.shape[:2], *np.ravel([taps, stride], "F"))
    kernels = split.permute(*range(3, 2 * ndim + 2, 2), 1, 0, *range(2, 2 * ndim + 2, 2))
    return kernels.flatten(0, ndim).flip(list(range(2, ndim + 2)))
