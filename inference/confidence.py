"""How sure a model is of a mask, from the entropy of its probabilities."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from autoseg.images.logit_stream import LogitStream

_MOST_VALUES = 2**25  # that are looked at in a scan
_CONCERNED = 0.05  # the probability from which a voxel counts for a label


class Confidence:
    """1 less the mean entropy, in bits, of "this label or not" over the voxels that may be it.

    It is the mean over the labels that the mask holds, and 0 for an empty mask. The folds' disagreement lowers it too,
    since their scores are averaged first.
    """

    def __init__(self) -> None:
        self._sums: Tensor | None = None  # entropy, voxels that may be the label, and those that are, by label

    def watch(self, logits: LogitStream, *, regions: bool) -> LogitStream:
        """The same scores, which are measured as they are read."""
        step = math.ceil((math.prod(logits.shape) / _MOST_VALUES) ** 0.5)

        def chunks(axis: int) -> Iterator[Tensor]:
            sparse = (slice(None), *(slice(None, None, 1 if other == axis else step) for other in range(3)))
            for chunk in logits.chunks(axis):
                sample = chunk[sparse].flatten(1)
                probabilities = sample.sigmoid() if regions else sample.softmax(0)[1:]
                labels, voxels = (probabilities > _CONCERNED).nonzero(as_tuple=True)
                chance = probabilities[labels, voxels]
                bits = (torch.special.entr(chance) + torch.special.entr(1 - chance)) / math.log(2)
                parts = torch.stack([bits, torch.ones_like(chance), chance > 0.5]).double()
                sums = parts.new_zeros(3, len(probabilities)).index_add_(1, labels, parts)
                self._sums = sums if self._sums is None else self._sums + sums
                yield chunk

        return replace(logits, chunks=chunks)

    def entropy(self, index: int) -> float:
        """Returns one label's mean entropy, also if the mask lacks it. It is 0 where no voxel may be that label."""
        return 0.0 if self._sums is None else float(self._sums[0, index] / self._sums[1, index].clamp(min=1))

    @property
    def value(self) -> float:
        if self._sums is None or not (found := self._sums[2] > 0).any():
            return 0.0
        return float(1 - (self._sums[0, found] / self._sums[1, found]).mean())
