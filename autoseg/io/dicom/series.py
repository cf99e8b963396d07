"""The frames of a DICOM series as volumes."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, file_digest
from autoseg.core.units import counted
from autoseg.core.volume import LPS, Opened, checked_grid
from autoseg.io.dicom.headers import Instance, read_dataset
from autoseg.io.dicom.planes import Plane
from autoseg.io.dicom.stacks import JITTER, SAME_MM, heights_of, is_even, split_stack, usual_gaps
from autoseg.io.faults import reading

_MISSING = 1.4  # a gap of this many times the spacing around it has lost a slice


@dataclass(frozen=True, eq=False)
class Series:
    """One volume. It is its scan's header. `planes` rise along their normal, and `first` stands for all files."""

    name: str
    first: Instance
    planes: tuple[Plane, ...]
    repeated: int = 0  # slices that were left out, as others lie there

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(plane.path for plane in self.planes))

    @property
    def path(self) -> Path:
        """For messages: its file, or the folder of its first."""
        return (
            self.first.path if all(plane.path is self.first.path for plane in self.planes) else self.first.path.parent
        )

    @cached_property
    def levels(self) -> np.ndarray:
        """Each slice's place on the grid. An uneven series lies on an even grid of its finest spacing."""
        heights = heights_of(self.planes)
        if is_even(heights) or np.diff(heights).min() < SAME_MM:
            return np.arange(len(heights), dtype=float)
        length = heights[-1] - heights[0]
        return (heights - heights[0]) / length * round(length / usual_gaps(np.diff(heights)).min())

    @property
    def is_uneven(self) -> bool:
        return not np.array_equal(self.levels, np.arange(len(self.planes)))

    @property
    def notes(self) -> list[str]:
        """What was assumed in stacking it, unless it cannot be stacked."""
        try:
            self._step()
        except AutosegError:
            return []
        causes = {
            f"has {counted(self.repeated, 'slice')} where others lie, which it does without": self.repeated,
            "has slices at uneven distances, and is interpolated onto an even grid": self.is_uneven,
            "has no position in the patient, so its frames are stacked in order, with left and right unknown": (
                len(self.planes) > 1 and not self.planes[0].placed
            ),
        }
        return [f"The series in {self.path} {cause}." for cause, applies in causes.items() if applies]

    def open(self) -> Opened:
        plane, channels, step = self.planes[0], self.first.channels, self._step()
        grid = checked_grid((*plane.size, round(self.levels[-1]) + 1), LPS @ plane.affine(step), channels, self.path)
        return Opened(grid, channels, self._read, self)

    def _step(self) -> np.ndarray:
        """Returns the step from one slice of the grid to the next. With a tilted gantry it is not their normal."""
        first, positions = self.planes[0], np.array([plane.position for plane in self.planes])
        if len(positions) == 1:
            return first.normal * (first.thickness or 1)
        gaps, what = np.diff(positions @ first.normal), f"The series {self.name} in {self.path}"
        if gaps.min() < SAME_MM:
            raise AutosegError(f"{what} has several images at one position. Export one volume of it.")
        if self.is_uneven:
            usual, counts = usual_gaps(gaps), gaps / gaps.min()
            # A protocol that doubles the spacing thickens the slices too.
            if len({p.thickness for p in self.planes}) == 1 and np.allclose(counts, counts.round(), atol=2 * JITTER):
                usual[:] = gaps.min()
            if (gaps / usual).max() > _MISSING:
                widest = int((gaps / usual).argmax())
                before, after = (plane.path.name for plane in self.planes[widest : widest + 2])
                raise AutosegError(
                    f"{what} has a missing slice: {before} and {after} lie {gaps[widest]:.3g} mm apart, where the "
                    f"spacing is {usual[widest]:.3g} mm. Export the whole series again."
                )
        step = (positions[-1] - positions[0]) / self.levels[-1]
        off = np.linalg.norm(positions - positions[0] - self.levels[:, None] * step, axis=1).max()
        if off > JITTER * np.linalg.norm(step):
            raise AutosegError(
                f"{what} has slices that lie up to {off:.3g} mm to the side of a straight stack. "
                "Export a reconstruction that is one stack."
            )
        return step

    def _read(self) -> np.ndarray:
        from autoseg.io.dicom.pixels import values_of

        (columns, rows), channels = self.planes[0].size, self.first.channels
        data = np.empty((channels, len(self.planes), rows, columns), np.int16)
        wanted = defaultdict[Path, dict[int, list[int]]](dict)
        for level, plane in enumerate(self.planes):
            wanted[plane.path].setdefault(plane.frame, []).append(level)
        for path, levels in wanted.items():
            with reading(path):
                for frame, values in values_of(read_dataset(path, pixels=True), levels.keys(), channels):
                    if data.dtype == np.int16 and (values.dtype.kind == "f" or np.abs(values).max() >= 2**15):
                        data = data.astype(np.float32)
                    for level in levels.pop(frame):
                        left, top = self.planes[level].tile or (0, 0)
                        data[:, level] = values[:, top : top + rows, left : left + columns]
                if levels:
                    raise ValueError("it lacks some of its frames")
        data = data[:1] if channels > 1 and (data == data[0]).all() else data
        return (self._evened(data) if self.is_uneven else data).transpose(0, 3, 2, 1)

    def _evened(self, data: np.ndarray) -> np.ndarray:
        places = np.interp(np.arange(round(self.levels[-1]) + 1), self.levels, np.arange(len(self.levels)))
        even = np.empty((len(data), len(places), *data.shape[2:]), np.float32)
        for level, place in enumerate(places):
            below = min(int(place), len(self.levels) - 2)
            even[:, level] = data[:, below] * (below + 1 - place) + data[:, below + 1] * (place - below)
        return even


def volumes_of(instances: Sequence[Instance]) -> list[Series]:
    """Returns one series' volumes, the largest first: one for each plane and size, and for each echo or phase."""
    stacks: list[list[Plane]] = []
    # A file may have been copied twice. Some anonymisers give all files one UID, so the rest must agree too.
    planes = {(p.uid or p.path, p.frame, p.number, p.position, p.phase): p for file in instances for p in file.planes}
    for plane in planes.values():
        if stack := next((stack for stack in stacks if _alike(stack[0], plane)), None):
            stack.append(plane)
        else:
            stacks.append([plane])
    parts = []
    for stack in stacks:
        split = split_stack(stack)
        parts += [(part, len(stack) - sum(map(len, split))) for part in split]
    parts.sort(key=lambda pair: _rank(pair[0]))
    by_path = {id(instance.path): instance for instance in instances}
    names = _names(instances[0].series, parts[0][0][0].path) if parts else []
    return [
        Series(name, by_path[id(part[0].path)], tuple(part), repeated)
        for name, (part, repeated) in zip(names, parts, strict=False)
    ]


def _rank(part: Sequence[Plane]) -> tuple[object, ...]:
    first = part[0]
    return -len(part), [(len(text), text) for text in first.phase], first.across, first.number, first.frame


def _names(uid: str, first: Path) -> "itertools.chain[str]":
    name = uid if re.fullmatch(r"[0-9][0-9.]{0,127}", uid) else digest(uid) if uid else file_digest(first)
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _alike(first: Plane, second: Plane) -> bool:
    if first.size != second.size or first.placed != second.placed or not (first.placed or first.path == second.path):
        return False
    if first.across == second.across and first.down == second.down:
        return True
    steps = zip(first.across + first.down, second.across + second.down, strict=True)
    return not any(abs(a - b) > 1e-3 * max(map(abs, first.across)) for a, b in steps)
