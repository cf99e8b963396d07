"""Sorting the slices of a series into volumes: echoes, phases and repeats apart, overlapping acquisitions together."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from autoseg.io.dicom.headers import attributes_of
from autoseg.io.dicom.index import remembered
from autoseg.io.dicom.planes import PHASES, Plane

SAME_MM = 0.01
JITTER = 0.1  # of the step between slices: positions are rounded, often to a tenth of a millimetre
_ACQUISITION = PHASES.index("AcquisitionNumber")
_TIMES = ((0x00181060,), (0x00080032,), (0x00080033,))  # of the trigger, the acquisition and the content
Stack = list[Plane]


def heights_of(stack: Sequence[Plane]) -> np.ndarray:
    return np.array([plane.position for plane in stack]) @ stack[0].normal


def usual_gaps(gaps: np.ndarray) -> np.ndarray:
    """Returns the spacing around each gap: the widest that three gaps in a row there all have."""
    if len(gaps) < 3:
        return np.full(len(gaps), gaps.min())
    runs = np.pad(np.lib.stride_tricks.sliding_window_view(gaps, 3).min(axis=1), 3, mode="edge")
    return np.lib.stride_tricks.sliding_window_view(runs, 5).max(axis=1)


def is_even(heights: np.ndarray) -> bool:
    even, step = np.linspace(heights[0], heights[-1], max(len(heights), 2), retstep=True)
    return bool(np.abs(heights - even).max() <= JITTER * step)


def split_stack(planes: Sequence[Plane]) -> list[Stack]:
    """Returns the volumes among parallel slices of one size, each rising along the normal."""
    stack = [planes[index] for index in np.argsort(heights_of(planes), kind="stable")]
    heights = heights_of(stack)
    levels = np.cumsum(np.diff(heights, prepend=heights[0]) >= SAME_MM).tolist()
    if levels[-1] + 1 == len(stack):
        return [stack] if is_even(heights) else _by_acquisition(stack) or [stack]
    for count in (1, 2):
        for tags in itertools.combinations(range(len(PHASES)), count):
            keys = [tuple(plane.phase[tag] for tag in tags) for plane in stack]
            if len(set(zip(keys, levels, strict=True))) == len(stack) and _is_balanced(keys, levels):
                return _grouped(stack, keys)
    if parts := _by_acquisition(stack):
        return parts
    if 2 * sum(count > 1 for count in Counter(levels).values()) < levels[-1] + 1:  # a few were sent twice
        return [[min(twins, key=lambda plane: plane.number) for twins in _grouped(stack, levels)]]
    files = list(dict.fromkeys(plane.path for plane in stack))
    numbers = remembered(f"volumes {files[0].absolute()} {len(stack)}", files, lambda: _volume_numbers(stack, levels))
    return _grouped(stack, numbers) if numbers else [stack]


def _grouped(stack: Stack, keys: Sequence[Hashable]) -> list[Stack]:
    parts = defaultdict(list)
    for plane, key in zip(stack, keys, strict=True):
        parts[key].append(plane)
    return list(parts.values())


def _is_balanced(keys: Sequence[Hashable], levels: Sequence[int]) -> bool:
    """Whether each key occurs at every position, and equally often at all."""
    counts = Counter(zip(keys, levels, strict=True))
    kinds = {(key, count) for (key, _), count in counts.items()}
    return len(counts) == len(kinds) * (levels[-1] + 1) and len(kinds) == len(set(keys))


def _by_acquisition(stack: Stack) -> list[Stack] | None:
    """Splits by a tag whose parts differ in extent. Acquisitions that only continue one another are joined."""
    for tag in (_ACQUISITION, *range(len(PHASES))):
        parts = _grouped(stack, [plane.phase[tag] for plane in stack])
        spans = list(map(heights_of, parts))
        if not 1 < len(parts) <= len(stack) / 2 or any((np.diff(span) < SAME_MM).any() for span in spans):
            continue
        joined, top = list[Plane](), -np.inf
        for part, span in zip(parts, spans, strict=True):  # they are in the order of their lowest slices
            beyond = span > top + (np.diff(span).min() / 2 if len(span) > 1 else SAME_MM)
            if 2 * np.sum(~beyond) >= min(len(part), len(joined) or np.inf):
                break
            joined += itertools.compress(part, beyond)
            top = span[-1]
        else:
            return [joined]
        if all(len(span) > 2 and is_even(span) for span in spans):
            return parts
    return None


def _volume_numbers(stack: Stack, levels: list[int]) -> list[int] | None:
    """Returns each slice's volume: by all attributes that vary alike at every position, and then by its order."""
    files = {path: attributes_of(path) for path in dict.fromkeys(plane.path for plane in stack)}
    frames = [files[plane.path][min(plane.frame, len(files[plane.path]) - 1)] for plane in stack]
    keys: list[Hashable] = [()] * len(stack)
    for place in dict.fromkeys(place for frame in frames for place in frame):
        values = [frame.get(place) for frame in frames]
        if len(set(values)) > 1 and _is_balanced(finer := list(zip(keys, values, strict=True)), levels):
            numbers = {key: number for number, key in enumerate(dict.fromkeys(finer))}
            keys = [numbers[key] for key in finer]
    twins = defaultdict(list)
    for index, place in enumerate(zip(keys, levels, strict=True)):
        twins[place].append(index)

    def time_at(tag: Hashable) -> Callable[[int], tuple[float, ...]]:
        return lambda index: (float(text) if (text := frames[index].get(tag, "")).replace(".", "", 1).isdigit() else 0,)

    for order in (lambda index: (stack[index].number, stack[index].frame), *map(time_at, _TIMES)):
        if all(len(set(map(order, indices))) == len(indices) for indices in twins.values()):
            ranks = {index: rank for indices in twins.values() for rank, index in enumerate(sorted(indices, key=order))}
            volumes = {key: n for n, key in enumerate(dict.fromkeys((keys[i], ranks[i]) for i in range(len(stack))))}
            return [volumes[keys[index], ranks[index]] for index in range(len(stack))]
    return None
