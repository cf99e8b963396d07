"""Labels that a file holds by name: 3D Slicer's segments, and DICOM's segments and structures."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.limits import MAX_LABELS
from autoseg.core.volume import Volume
from autoseg.io.faults import reading
from autoseg.io.formats import LabelFile, OrganFile, format_of, open_source, path_of, read_mask
from autoseg.io.placement import place
from autoseg.plans.labels import values_in

_DEFAULT_NAME = re.compile(r"(?:segment|label)(?:[ _]?([1-9][0-9]{0,6}))?", re.IGNORECASE)


@dataclass(frozen=True)
class Segment:
    """`draw` gives its voxels on a scan's canonical grid. Segments may overlap."""

    name: str
    number: int  # its label value, if nothing else says what that is; 0 if the file gives it none
    draw: Callable[[Volume], np.ndarray]


def is_unnamed(name: str) -> bool:
    """Whether the name is a tool's default, such as `Segment_2` or `label 5`."""
    return bool(_DEFAULT_NAME.fullmatch(name))


def number_in(name: str) -> int | None:
    """Returns the N of a default name."""
    return int(found[1]) if (found := _DEFAULT_NAME.fullmatch(name)) and found[1] else None


def read_segments(file: LabelFile) -> list[Segment] | None:
    """Returns the file's segments, or None if it is a plain map of values."""
    with reading(path := path_of(file)):
        if format_of(path) == "dicom":
            from autoseg.io.dicom.labels import read_labels

            segments = _numbered_by_name(list(itertools.starmap(Segment, read_labels(path))))
        elif not (path.suffix.lower() == ".nrrd" and (segments := _slicers(path))):
            return [Segment(file.name, 0, partial(_draw_organ, path))] if isinstance(file, OrganFile) else None
    if len(segments) > MAX_LABELS:
        raise AutosegError(f"{path} holds {len(segments):,} segments. autoseg takes {MAX_LABELS:,}: remove some.")
    return segments


def _numbered_by_name(segments: list[Segment]) -> list[Segment]:
    """Takes `Segment_2` for label 2, unless the names count from a bare `Segment`, as older Slicers' do."""
    if any(is_unnamed(segment.name) and not number_in(segment.name) for segment in segments):
        return segments
    return [replace(segment, number=number_in(segment.name) or segment.number) for segment in segments]


def _draw_organ(path: Path, on: Volume) -> np.ndarray:
    mask = read_mask(path)
    if len(values := values_in(mask.data)) > 1:
        raise AutosegError(
            f"{path} holds {len(values)} values, but a file for one organ holds one. "
            "If it is a map of all labels, pick it alone with --label."
        )
    return place(mask, on)[0] != 0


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
    return segments if opened.channels == 1 and "Segment0_LabelValue" in fields else _numbered_by_name(segments)
