"""Coarse to fine: a few tiles cover the scan once, and the rest run only where those leave a label or a doubt."""

from collections.abc import Sequence

from torch import Tensor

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


def core(start: int, weights: Tensor) -> slice:
    """Returns the part of an axis to which the tile with that start and those blending weights matters."""
    heavy = (weights >= min(_LEAST_WEIGHT, float(weights.max()))).nonzero()
    return slice(start + int(heavy[0]), start + int(heavy[-1]) + 1)


def is_unsettled(logits: Tensor, *, regions: bool) -> bool:
    """Returns whether any voxel of (output, z, y, x) is a label or may be one."""
    lead = logits if regions else logits[1:].amax(0) - logits[0]
    return not lead.max() < -_MARGIN
