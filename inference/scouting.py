"""Coarse to fine: a few tiles cover the scan once, and the rest run only where those leave a label or a doubt."""

import itertools
from collections.abc import Mapping, Sequence

from torch import Tensor

from autoseg.plans.tiles import tile_borders

# A voxel is settled as background once that leads every label by this many logits: odds of 20 to 1.
_MARGIN = 3.0
# A tile matters to the voxels where it has at least this part of the blending weight along each axis.
_LEAST_WEIGHT = 0.1


def scout_starts(starts: Sequence[int], side: int) -> list[int]:
    """Returns the fewest of the tiles' sorted starts along an axis whose tiles still cover it."""
    chosen = [starts[0]]
    for start, following in zip(starts[1:], [*starts[2:], None], strict=False):
        if following is None or following > chosen[-1] + side:
            chosen.append(start)
    return chosen


def cores(weights: Mapping[int, Tensor]) -> dict[int, slice]:
    """Returns, by each tile's start, the part of an axis to which it matters, from its blending weights."""
    heavy = {start: (w >= min(_LEAST_WEIGHT, float(w.max()))).nonzero() for start, w in weights.items()}
    return {start: slice(start + int(places[0]), start + int(places[-1]) + 1) for start, places in heavy.items()}


def cells(starts: Sequence[int], side: int) -> dict[int, slice]:
    """Returns, by each tile's start, the part of an axis that it covers and no other tile's centre is nearer to."""
    borders = itertools.pairwise([starts[0], *tile_borders(starts, side), starts[-1] + side])
    return {
        start: slice(max(first, start), min(end, start + side))
        for start, (first, end) in zip(starts, borders, strict=True)
    }


def is_unsettled(logits: Tensor, *, regions: bool) -> bool:
    """Returns whether any voxel of (output, z, y, x) is a label or may be one."""
    lead = logits if regions else logits[1:].amax(0) - logits[0]
    return not lead.max() < -_MARGIN
