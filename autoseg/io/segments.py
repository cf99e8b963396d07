"""Labels that a file holds by name: 3D Slicer's segments, and DICOM's segments and structures."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.limits import MAX_LABELS
from autoseg.core.volume import Volume
from autoseg.io.faults import reading
from autoseg.io.formats import format_of, open_source
from autoseg.io.placement import place


@dataclass(frozen=True)
class Segment:
    """`draw` gives its voxels on a scan's canonical grid. Segments may overlap."""

    name: str
    number: int
    draw: Callable[[Volume], np.ndarray]


def read_segments(path: Path) -> list[Segment] | None:
    """Returns the file's segments, or None if it is a plain map of values."""
    with reading(path):
        if format_of(path) == "dicom":
            from autoseg.io.dicom.labels import read_labels

            segments = list(itertools.starmap(Segment, read_labels(path)))
        elif not (path.suffix.lower() == ".nrrd" and (segments := _slicers(path))):
            return None
    if len(segments) > MAX_LABELS:
        raise AutosegError(f"{path} holds {len(segments):,} segments. autoseg takes {MAX_LABELS:,}: remove some.")
    return segments


def _slicers(path: Path) -> list[Segment]:
    opened = open_source(path, mask=True)
    fields, read = opened.header.fields, cache(opened.read)
    if opened.channels > 1 and "Segment0_Name" not in fields:
        raise AutosegError(f"{path} has {opened.channels} layers but names no segments. Export it as one labelmap.")

    @lru_cache(maxsize=1)
    def placed(layer: int, on: Volume) -> np.ndarray:
        data = opened.grid.to_canonical(read()[layer][None])
        return place(Volume(data, opened.grid, path, opened.header), on)[0]

    def draw(layer: int, value: int | None, on: Volume) -> np.ndarray:
        return placed(layer, on) != 0 if value is None else placed(layer, on) == value

    segments = []
    for number in itertools.takewhile(lambda number: f"Segment{number}_Name" in fields, itertools.count()):
        # Before Slicer 4.11 each segment was a layer of its own.
        name, layer, value = (fields.get(f"Segment{number}_{key}") for key in ("Name", "Layer", "LabelValue"))
        voxels = partial(draw, int(layer or number * (opened.channels > 1)), value and int(value))
        segments.append(Segment(name, int(value) if value and opened.channels == 1 else number + 1, voxels))
    return segments
