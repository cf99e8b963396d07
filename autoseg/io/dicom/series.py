"""The frames of a DICOM series as volumes."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest
from autoseg.core.volume import LPS, Opened, checked_grid
from autoseg.io.dicom.headers import Instance, Plane, read_dataset
from autoseg.io.faults import reading

_SAME_MM = 0.01
_JITTER = 0.1  # of the step between slices: positions are rounded, often to a tenth of a millimetre


@dataclass(frozen=True, eq=False)
class Series:
    """One volume. It is its scan's header. `planes` rise along their normal, and `first` stands for all files."""

    name: str
    first: Instance
    planes: tuple[Plane, ...]

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(plane.path for plane in self.planes))

    @property
    def path(self) -> Path:
        """For messages: its file, or the folder of its first."""
        return self.first.path if len(self.files) == 1 else self.first.path.parent

    def open(self) -> Opened:
        plane = self.planes[0]
        grid = checked_grid((*plane.size, len(self.planes)), LPS @ plane.affine(self._step()), 1, self.path)
        return Opened(grid, 1, self._read, self)

    def _step(self) -> np.ndarray:
        """From one slice to the next. With a tilted gantry it is not along their normal."""
        first, positions = self.planes[0], np.array([plane.position for plane in self.planes])
        if len(positions) == 1:
            return first.normal * (first.thickness or 1)
        step, gaps = (positions[-1] - positions[0]) / (len(positions) - 1), np.diff(positions @ first.normal)
        off = np.linalg.norm(positions - positions[0] - np.arange(len(positions))[:, None] * step, axis=1).max()
        usual, what = float(np.sort(gaps)[(len(gaps) - 1) // 2]), f"The series {self.name} in {self.path}"
        if gaps.min() < _SAME_MM:
            raise AutosegError(f"{what} has several images at one position. Export one volume of it.")
        if off <= _JITTER * np.linalg.norm(step):
            return step
        widest, counts = int(gaps.argmax()), gaps / usual
        if np.allclose(counts, counts.round(), atol=2 * _JITTER) and counts.max() > 1.5:
            before, after = (plane.path.name for plane in self.planes[widest : widest + 2])
            raise AutosegError(
                f"{what} has a missing slice: {before} and {after} lie {gaps[widest]:.3g} mm apart, where the "
                f"spacing is {usual:.3g} mm. Export the whole series again."
            )
        raise AutosegError(
            f"{what} has an uneven spacing: its slices are {gaps.min():.3g} to {gaps.max():.3g} mm apart, and up to "
            f"{off:.3g} mm off an even stack. Export an evenly spaced reconstruction."
        )

    def _read(self) -> np.ndarray:
        from autoseg.io.dicom.pixels import frames_of

        whole = all(plane.slope.is_integer() and plane.intercept.is_integer() for plane in self.planes)
        data = np.empty((len(self.planes), *self.planes[0].size[::-1]), np.int16 if whole else np.float32)
        places = {(plane.path, plane.index): level for level, plane in enumerate(self.planes)}
        for path in self.files:
            with reading(path):
                for index, stored in enumerate(frames_of(read_dataset(path, pixels=True))):
                    if (level := places.pop((path, index), None)) is not None:
                        values = stored * self.planes[level].slope + self.planes[level].intercept
                        if data.dtype == np.int16 and (stored.dtype.kind == "f" or np.abs(values).max() >= 2**15):
                            data = data.astype(np.float32)
                        data[level] = values
        if places:
            raise ValueError(f"{next(iter(places))[0].name} lacks some of its frames")
        return data.T[None]


def volumes_of(instances: Sequence[Instance]) -> list[Series]:
    """Of one series: a volume for each plane and size, and for each echo or phase. The largest comes first."""
    stacks: list[list[Plane]] = []
    # A file may have been copied twice. Some anonymisers give all files one UID, so the position must agree too.
    for plane in {(file.uid, p.index, p.position, p.phase): p for file in instances for p in file.planes}.values():
        if stack := next((stack for stack in stacks if _alike(stack[0], plane)), None):
            stack.append(plane)
        else:
            stacks.append([plane])
    parts = [part for stack in stacks for part in _phases(stack)]
    parts.sort(key=lambda part: (-len(part), [(len(text), text) for text in part[0].phase], part[0].across))
    uid, by_path = instances[0].series, {instance.path: instance for instance in instances}
    name = uid if re.fullmatch(r"[0-9][0-9.]{0,127}", uid) else digest(uid)
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return [Series(name, by_path[part[0].path], tuple(part)) for name, part in zip(names, parts, strict=False)]


def _alike(first: Plane, second: Plane) -> bool:
    steps = zip(first.across + first.down, second.across + second.down, strict=True)
    tolerance = 1e-3 * max(map(abs, first.across))
    return first.size == second.size and not any(abs(a - b) > tolerance for a, b in steps)


def _phases(stack: Sequence[Plane]) -> list[list[Plane]]:
    """Sorted stacks, split by the fewest tags that leave each position once in each."""
    normal = stack[0].normal
    stack = sorted(stack, key=lambda plane: float(normal @ plane.position))
    tags = range(len(stack[0].phase))
    for chosen in itertools.chain.from_iterable(itertools.combinations(tags, count) for count in range(3)):
        parts = defaultdict(list)
        for plane in stack:
            parts[tuple(plane.phase[tag] for tag in chosen)].append(plane)
        once = all((np.diff([normal @ p.position for p in part]) >= _SAME_MM).all() for part in parts.values())
        if once and len(set(map(len, parts.values()))) == 1 and (len(parts) == 1 or len(parts) < len(stack)):
            return list(parts.values())
    return [stack]
