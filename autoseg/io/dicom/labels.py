"""Reading a segmentation (SEG) or a structure set (RTSTRUCT) onto a scan's grid, by world position."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from autoseg.core.errors import AutosegError
from autoseg.core.volume import LPS, Grid, Volume, bounding_box, box_shape
from autoseg.io.dicom.contours import fill
from autoseg.io.dicom.headers import (
    LABEL_MODALITIES,
    contour_points,
    frames_of_reference,
    read_dataset,
    referenced_series,
)
from autoseg.io.dicom.pixels import frames_of
from autoseg.io.dicom.planes import Lookup, Plane, frame_lookups, numbers, planes_of
from autoseg.io.dicom.series import Series
from autoseg.io.dicom.stacks import is_even, usual_gaps
from autoseg.io.dicom.tree import read_tree

Named = tuple[str, int, Callable[[Volume], np.ndarray]]
_OFF_SLICE = 0.3  # of a voxel
_BACKGROUND_CODE = "125040"


def read_labels(path: Path) -> list[Named]:
    """Returns the segments of a file, or of a folder's files, without structures that have no contours."""
    if path.is_dir():
        if not (files := read_tree(path).labels):
            raise AutosegError(f"{path} holds no DICOM SEG or RTSTRUCT. Export the labels as one of those.")
        return [named for file in files for named in read_labels(file.path)]
    dataset = read_dataset(path)
    if (modality := dataset.get("Modality")) not in LABEL_MODALITIES:
        raise AutosegError(f"{path} is a {modality or 'DICOM'} file. DICOM labels must be a SEG or an RTSTRUCT.")

    def checked(draw: Callable[[Volume], np.ndarray], on: Volume) -> np.ndarray:
        frames = frames_of_reference(dataset)
        scan = on.header.first if isinstance(on.header, Series) and frames else None
        # Some planning systems give a structure set a new frame, and still name its series.
        if scan and scan.frame_of_reference not in ("", *frames) and scan.series not in referenced_series(dataset):
            raise AutosegError(f"{path} was drawn in another frame of reference than {on.path}. Pair it with its scan.")
        return draw(on)

    if dataset.Modality == "SEG" and ("Rows" not in dataset or "TotalPixelMatrixRows" in dataset):
        raise AutosegError(f"{path} is a SEG of surfaces or of a tiled slide. Export it as a SEG of slices.")
    found = _structures(dataset, path) if dataset.Modality == "RTSTRUCT" else _segments(dataset, path)
    return [(name.strip() or f"label {number}", number, partial(checked, draw)) for name, number, draw in found]


def extent_of(path: Path) -> np.ndarray:
    """Returns points, as rows in RAS, whose bounds hold all that a file of labels has drawn."""
    dataset = read_dataset(path)
    if dataset.Modality == "RTSTRUCT":
        points = [contour_points(contour) for contours in _contours(dataset).values() for contour in contours]
    else:
        planes = [plane for plane in planes_of(dataset, path) if plane.placed]
        corners = np.array([(x, y, 0, 1) for x in (0, dataset.Columns - 1) for y in (0, dataset.Rows - 1)])
        points = [corners @ plane.affine(plane.normal)[:3].T for plane in planes]
    return np.concatenate([np.empty((0, 3)), *points]) @ LPS[:3, :3]


def _outside(path: Path) -> AutosegError:
    return AutosegError(f"{path} lies outside its scan, by their headers. Check that they belong together.")


def _contours(dataset: Any) -> dict[int, list[Any]]:
    """Returns the closed contours by their structure's number."""
    outlines = defaultdict[int, list[Any]](list)
    for item in dataset.get("ROIContourSequence", ()):
        closed = (c for c in item.get("ContourSequence", ()) if c.get("ContourGeometricType", "").startswith("CLOSED"))
        outlines[int(item.ReferencedROINumber)] += [contour for contour in closed if "ContourData" in contour]
    return outlines


def _structures(dataset: Any, path: Path) -> list[Named]:
    outlines = _contours(dataset)
    if len(outlines) < len(dataset.StructureSetROISequence) and "RTROIObservationsSequence" not in dataset:
        raise ValueError("it ends within its contours")

    def polygons_of(number: int, grid: Grid) -> list[np.ndarray]:
        """Returns the structure's contours that reach into the grid, in its indices."""
        to_grid = np.linalg.solve(grid.affine, LPS)
        polygons = (contour_points(contour) @ to_grid[:3, :3].T + to_grid[:3, 3] for contour in outlines[number])
        return [p for p in polygons if ((p.max(axis=0) > -0.6) & (p.min(axis=0) < np.array(grid.shape) - 0.4)).all()]

    def draw(number: int, on: Volume) -> np.ndarray:
        # A couch or a body may reach beyond the scan. If nothing lies mostly within it, the scan is another.
        polygons = polygons_of(number, on.grid)
        others = (2 * len(polygons_of(other, on.grid)) >= len(drawn) for other, drawn in outlines.items() if drawn)
        if 2 * len(polygons) < len(outlines[number]) and not any(others):
            raise _outside(path)
        return _rasterise(polygons, path, on) if polygons else np.zeros(on.grid.shape, bool)

    return [
        (str(roi.get("ROIName") or ""), number, partial(draw, number))
        for roi in dataset.StructureSetROISequence
        if outlines.get(number := int(roi.ROINumber))
    ]


def _rasterise(polygons: list[np.ndarray], path: Path, on: Volume) -> np.ndarray:
    """A voxel is inside if an odd number of its slice's contours enclose its centre."""
    extents = np.max([np.ptp(polygon, axis=0) for polygon in polygons], axis=0)
    axis, shape = int(extents.argmin()), on.grid.shape
    # Contours lie in a series' own slices, which are not the grid's where those are uneven.
    slices = np.arange(shape[axis], dtype=float)
    if isinstance(on.header, Series) and on.header.is_uneven and on.grid.axes[axis] == 2:
        slices = slices[-1] - on.header.levels[::-1] if axis in on.grid.flipped else on.header.levels

    def slice_at(level: Any) -> Any:
        return np.interp(level, [slices[0] - 1, *slices, slices[-1] + 1], np.arange(-1, len(slices) + 1))

    planes = defaultdict(list)
    for polygon in polygons:
        planes[round(float(slice_at(polygon[:, axis].mean())), 1)].append(np.delete(polygon, axis, axis=1))
    levels = np.sort(list(planes))
    # Planes finer than the slices cover them all. Coarser ones would leave slices between them as background.
    gaps = np.diff(levels) if len(levels) > 1 else np.ones(1)
    off, regular = np.abs(levels - levels.round()).max() > _OFF_SLICE, np.sum(gaps < gaps.min() + 0.2) >= 3
    nearest, drawn = slice_at(np.arange(shape[axis])).round(), set(levels.round().tolist())
    striped = np.any((gaps > 1.15) & (np.abs(gaps - gaps.round()) > _OFF_SLICE - 0.1))
    if extents[axis] > 2 * _OFF_SLICE or striped or (gaps.min() > 1.15 and (off or regular)):
        raise AutosegError(f"{path} has contours that do not lie in its scan's slices. Export it with its own series.")
    mask = np.zeros(shape, bool)
    for level, pixels in zip(nearest, np.moveaxis(mask, axis, 0), strict=True):
        if level in drawn:
            pixels[:] = fill(planes[levels[np.abs(levels - level).argmin()]], pixels.shape)
    return mask


def _segments(dataset: Any, path: Path) -> list[Named]:
    kind, planes = dataset.get("SegmentationType"), cache(lambda: planes_of(dataset, path))
    least = int(dataset.get("MaximumFractionalValue") or 0) // 2 if kind == "FRACTIONAL" else 0
    named = {int(item.SegmentNumber): str(item.get("SegmentLabel") or "") for item in _foreground(dataset)}

    @cache
    def patches() -> dict[int, list[tuple[Plane, tuple[slice, ...], np.ndarray]]]:
        """Returns by segment each frame that holds some of it, with the box of that and its pixels."""
        found, frames = defaultdict(list), frames_of(read_dataset(path, pixels=True))
        for plane, value, (_, frame) in zip(planes(), frame_lookups(dataset), frames, strict=True):
            held = np.unique(frame).tolist() if kind == "LABELMAP" else [int(value("ReferencedSegmentNumber") or 1)]
            for number in named.keys() & held:
                inside = np.equal(frame.T, number) if kind == "LABELMAP" else np.greater(frame.T, least)
                if inside.any():
                    plane = plane if plane.placed else plane._replace(frame=_source_frame(value))
                    found[number].append((plane, box := bounding_box(inside), inside[box].copy()))
        return found

    def draw(number: int, on: Volume) -> np.ndarray:
        mask, parts = np.zeros(on.grid.shape, bool), patches()[number]
        if not planes()[0].placed:
            if planes()[0].size != on.grid.file_shape[:2] or not all(
                0 <= p[0].frame < on.grid.file_shape[2] for p in parts
            ):
                raise AutosegError(
                    f"{path} gives its frames no position, and is not of its scan's size. Export it again."
                )
            for plane, box, pixels in parts:
                on.grid.to_file(mask)[..., plane.frame][box] |= pixels
            return mask
        drawn = {patch[0].frame for found in patches().values() for patch in found}
        slab = _slabs(planes(), on, complete=len(drawn) < len(planes()))
        if sum(_stamp(mask, on.grid, slab(plane), box, pixels) for plane, box, pixels in parts) < len(parts) / 2:
            raise _outside(path)
        return mask

    return [(name, number, partial(draw, number)) for number, name in named.items()]


def _foreground(dataset: Any) -> Iterator[Any]:
    """Yields the segments but the background, which a label map marks by its padding value, its code or its name."""
    padding = dataset.get("PixelPaddingValue") if dataset.get("SegmentationType") == "LABELMAP" else None
    for item in dataset.SegmentSequence:
        codes = [code.get("CodeValue") for code in item.get("SegmentedPropertyTypeCodeSequence", ())]
        is_named = _BACKGROUND_CODE in codes or str(item.get("SegmentLabel")).strip().lower() == "background"
        if not (is_named or item.SegmentNumber == padding or (padding is None and not item.SegmentNumber)):
            yield item


def _source_frame(value: Lookup) -> int:
    sources = value("SourceImageSequence") or [{}]
    return int((numbers(sources[0].get("ReferencedFrameNumber")) or [1])[0]) - 1


def _slabs(planes: tuple[Plane, ...], on: Volume, *, complete: bool) -> Callable[[Plane], np.ndarray]:
    """Returns what gives a frame's affine, as a slab. `complete` says that the file has not left out empty frames."""
    normal, uneven = planes[0].normal, isinstance(on.header, Series) and on.header.is_uneven
    heights = np.unique(np.round([normal @ plane.position for plane in (on.header.planes if uneven else planes)], 2))
    gaps = np.diff(heights := heights[np.diff(heights, prepend=-np.inf) > 0.05])
    counts = gaps / gaps.min(initial=np.inf)
    if len(gaps) < 3 or not (
        uneven or (complete and not is_even(heights)) or np.abs(counts - counts.round()).max() > 0.2
    ):
        step = _step(planes, on.grid)
        return lambda plane: plane.affine(step)
    # Each frame reaches half way to its neighbours, but not across a gap.
    halves = np.pad(np.minimum(gaps, usual_gaps(gaps)), 1, mode="edge") / 2
    along = _step(planes[:1], on.grid)  # with a tilted gantry, not the normal
    along = along / (along @ normal)

    def slab(plane: Plane) -> np.ndarray:
        below, above = halves[np.abs(heights - normal @ plane.position).argmin() :][:2]
        affine = plane.affine(along * (below + above))
        affine[:3, 3] += along * (above - below) / 2
        return affine

    return slab


def _step(planes: tuple[Plane, ...], grid: Grid) -> np.ndarray:
    """How far a frame reaches. Empty frames are left out, and the thickness that is stated may be the beam's."""
    first, to_grid = planes[0], np.linalg.solve(grid.affine, LPS)[:3, :3]
    gaps = np.diff(np.unique(np.round([first.normal @ plane.position for plane in planes], 2)))
    gap = gaps[gaps > 0.05].min(initial=np.inf)
    if first.thickness and np.isclose(gap, first.thickness, rtol=0.05):
        return first.normal * gap
    moves = np.abs(to_grid @ np.transpose([first.across, first.down])).max(axis=1)
    if moves.min() < 1e-3:  # it lies in the scan's slices
        return (LPS @ grid.affine)[:3, moves.argmin()]
    return first.normal * min(gap, first.thickness or min(grid.spacing))


def _stamp(mask: np.ndarray, grid: Grid, slab: np.ndarray, box: Any, pixels: np.ndarray) -> bool:
    """Adds a frame's pixels to the mask, and tells whether they are within it."""
    affine = LPS @ slab
    affine[:, 3] = affine @ (box[0].start, box[1].start, 0, 1)
    edges = np.array([(x, y, z, 1) for x in (-0.5, len(pixels)) for y in (-0.5, pixels.shape[1]) for z in (-0.5, 0.5)])
    corners = np.linalg.solve(grid.affine, affine @ edges.T)[:3]
    ends = corners.min(axis=1), corners.max(axis=1) + 1
    low, high = (np.clip(np.floor(end), 0, grid.shape).astype(int) for end in ends)
    if not (high > low).all():
        return False
    target, to_frame = tuple(map(slice, low, high)), np.linalg.solve(affine, grid.affine)
    to_frame[:, 3] = to_frame @ (*low, 1)
    mask[target] |= ndimage.affine_transform(
        pixels[..., None], to_frame, 0, box_shape(target), order=0, mode="grid-constant"
    )
    return True
