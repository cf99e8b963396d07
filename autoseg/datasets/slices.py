"""The slices that a case was annotated on, where that is not all of them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.volume import Grid

PLANES = ("axial", "coronal", "sagittal")  # across the canonical z, y and x
_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")


@dataclass(frozen=True, eq=False)
class Slices:
    """Says for each slice along one canonical axis whether it is annotated."""

    axis: int
    annotated: np.ndarray

    @property
    def voxels(self) -> np.ndarray:
        """The same for each voxel, as an array that broadcasts to the scan's shape."""
        return self.annotated.reshape([-1 if axis == self.axis else 1 for axis in range(3)])

    def filled(self, mask: np.ndarray) -> np.ndarray:
        """Returns the mask with the nearest annotated slice in the place of every other."""
        kept = np.flatnonzero(self.annotated)
        nearest = np.searchsorted((kept[:-1] + kept[1:]) / 2, np.arange(len(self.annotated)))
        return mask.take(kept[nearest], self.axis)

    def estimated(self, mask: np.ndarray) -> np.ndarray:
        """Returns the mask filled between its first annotated slice and its last, as a guess at the whole labels."""
        between = np.logical_or.accumulate(self.annotated) & np.logical_or.accumulate(self.annotated[::-1])[::-1]
        return self.filled(mask) * Slices(self.axis, between).voxels


@dataclass(frozen=True)
class StatedSlices:
    """The slices as a user names them. `drawn` takes in every slice that holds a label, and none means all."""

    plane: str | None
    drawn: bool
    numbers: tuple[int, ...]  # from 0, in the order of the scan's file

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads such as `drawn`, `10, 20, 30-35`, `coronal drawn, 0-9` or `all`."""
        words = re.findall(r"[^\s,;:|\[\]]+", re.sub(r"\s*[-\u2013]\s*", "-", text.casefold()))
        if words == ["all"]:
            return cls(None, drawn=False, numbers=())
        planes = {word for word in words if word in PLANES}
        ranges = [_RANGE.fullmatch(word) for word in words if word not in (*PLANES, "drawn")]
        spans = [range(int(found[1]), int(found[2] or found[1]) + 1) for found in ranges if found]
        if not words or len(planes) > 1 or len(spans) < len(ranges) or not all(spans):
            raise AutosegError(
                f"'{text}' names no slices. Write 'drawn' for those that hold a label, or numbers such as "
                "'10, 20, 30-35', after one of axial, coronal and sagittal if need be."
            )
        return cls(min(planes, default=None), "drawn" in words or not spans, tuple(sorted(set().union(*spans))))

    def locate(self, labelled: np.ndarray, grid: Grid, path: Path) -> Slices | None:
        """Returns the slices in a scan with those labelled voxels, or None if they are all of it."""
        if not (self.drawn or self.numbers):
            return None
        holding = [np.ravel(labelled.any(axis=tuple({0, 1, 2} - {axis}))) for axis in range(3)]
        axis = self._axis([int(line.sum()) for line in holding], grid, path)
        size, order = grid.shape[axis], slice(None, None, -1 if axis in grid.flipped else 1)
        if max(self.numbers, default=0) >= size:
            raise AutosegError(
                f"{path} is said to be annotated on slice {self.numbers[-1]}, but its {PLANES[axis]} slices are "
                f"0 to {size - 1}. Correct its annotated slices."
            )
        drawn, annotated = holding[axis][order], np.isin(np.arange(size), self.numbers)
        if self.drawn:
            annotated |= drawn
        if stray := np.flatnonzero(drawn & ~annotated).tolist():
            raise AutosegError(
                f"{path} holds labels on {PLANES[axis]} slices that it is not said to be annotated on: "
                f"{first_few(list(map(str, stray)))}. Slices count from 0, in the file's order. List these, or 'drawn'."
            )
        if not annotated.any():
            raise AutosegError(f"{path} is empty, so none of its slices is drawn. List those that were looked at.")
        return None if annotated.all() else Slices(axis, annotated[order])

    def _axis(self, counts: list[int], grid: Grid, path: Path) -> int:
        """Returns the stated plane, or that which the labels lie in. `counts` are the slices that hold any, by axis."""
        if self.plane:
            return PLANES.index(self.plane)
        if not self.drawn or not any(counts):
            return grid.axes.index(2)
        if 2 * min(counts) > sorted(counts)[1]:
            found = ", ".join(f"{count} {plane}" for count, plane in zip(counts, PLANES, strict=True))
            raise AutosegError(
                f"The labels of {path} lie in {found} slices, which does not show the plane that they were drawn in. "
                "Name it, as in 'axial drawn'. Slices in several planes need an ignore label."
            )
        return counts.index(min(counts))
