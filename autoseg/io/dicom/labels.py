"""Reading a segmentation (SEG) or a structure set (RTSTRUCT) onto a scan's grid, by world position."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from autoseg.core.errors import AutosegError
from autoseg.core.volume import LPS, Grid, Volume, bounding_box, box_shape
from autoseg.io.dicom.contours import fill
from autoseg.io.dicom.headers import LABEL_MODALITIES, Plane, frame_of, frames_of_reference, planes_of, read_dataset
from autoseg.io.dicom.pixels import frames_of
from autoseg.io.dicom.series import Series
from autoseg.io.dicom.tree import read_tree

Named = tuple[str, int, Callable[[Volume], np.ndarray]]
_OFF_SLICE = 0.3  # of a voxel


def read_labels(path: Path) -> list[Named]:
    """Returns the segments of a file, or of a folder's files, without structures that have no contours."""
    if path.is_dir():
        if not (files := read_tree(path).labels):
            raise AutosegError(f"{path} holds no DICOM SEG or RTSTRUCT. Export the labels as one of those.")
        return [named for file in files for named in read_labels(file.path)]
    dataset = read_dataset(path)
    if dataset.Modality not in LABEL_MODALITIES:
        raise AutosegError(f"{path} is a {dataset.Modality} file. DICOM labels must be a SEG or an RTSTRUCT.")

    def checked(draw: Callable[[Grid], np.ndarray], on: Volume) -> np.ndarray:
        frame = isinstance(on.header, Series) and on.header.first.frame_of_reference
        if frame and frame not in (frames_of_reference(dataset) or [frame]):
            raise AutosegError(f"{path} was drawn in another frame of reference than {on.path}. Pair it with its scan.")
        return draw(on.grid)

    found = _structures(dataset, path) if dataset.Modality == "RTSTRUCT" else _segments(dataset, path)
    return [(name.strip() or f"label {number}", number, partial(checked, draw)) for name, number, draw in found]


def _outside(path: Path) -> AutosegError:
    return AutosegError(f"{path} lies outside its scan, by their headers. Check that they belong together.")


def _structures(dataset: Any, path: Path) -> list[tuple[str, int, Callable[[Grid], np.ndarray]]]:
    outlines = defaultdict[int, list[Any]](list)
    for item in dataset.ROIContourSequence:
        contours = item.get("ContourSequence", ())
        outlines[int(item.ReferencedROINumber)] += [c for c in contours if c.ContourGeometricType.startswith("CLOSED")]
    if len(outlines) < len(dataset.StructureSetROISequence) and "RTROIObservationsSequence" not in dataset:
        raise ValueError("it ends within its contours")
    return [
        (str(roi.get("ROIName") or ""), number, partial(_rasterise, outlines[number], path))
        for roi in dataset.StructureSetROISequence
        if outlines[number := int(roi.ROINumber)]
    ]


def _points(contour: Any) -> np.ndarray:
    """Parses the points itself, since pydicom makes an object of each number, which takes most of the time."""
    raw = contour.get_item("ContourData").value
    return np.array(raw.strip(b" \0").split(b"\\") if isinstance(raw, bytes) else raw, float).reshape(-1, 3)


def _rasterise(contours: list[Any], path: Path, grid: Grid) -> np.ndarray:
    """A voxel is inside if an odd number of its slice's contours enclose its centre."""
    to_grid = np.linalg.solve(grid.affine, LPS)
    polygons = [_points(contour) @ to_grid[:3, :3].T + to_grid[:3, 3] for contour in contours]
    extents = np.max([np.ptp(polygon, axis=0) for polygon in polygons], axis=0)
    if np.mean([((p > -1) & (p < grid.shape)).all(axis=1).any() for p in polygons]) < 0.5:
        raise _outside(path)
    axis, mask = int(extents.argmin()), np.zeros(grid.shape, bool)
    planes, slices = defaultdict(list), np.moveaxis(mask, axis, 0)
    for polygon in polygons:
        planes[round(polygon[:, axis].mean(), 1)].append(np.delete(polygon, axis, axis=1))
    levels = np.sort(list(planes))
    # Planes finer than the slices cover them all. Coarser ones would leave slices between them as background.
    gaps = np.diff(levels) if len(levels) > 1 else np.ones(1)
    off, regular = np.abs(levels - levels.round()).max() > _OFF_SLICE, np.sum(gaps < gaps.min() + 0.2) >= 3
    between = gaps.min() > 1.15 and (off or regular)
    if extents[axis] > 2 * _OFF_SLICE or between:
        raise AutosegError(f"{path} has contours that do not lie in its scan's slices. Export it with its own series.")
    for level in sorted(set(levels.round().astype(int).tolist()) & set(range(len(slices)))):
        slices[level] = fill(planes[levels[np.abs(levels - level).argmin()]], slices.shape[1:])
    return mask


def _segments(dataset: Any, path: Path) -> list[tuple[str, int, Callable[[Grid], np.ndarray]]]:
    kind, planes = dataset.SegmentationType, cache(lambda: planes_of(dataset, path))
    least = int(dataset.get("MaximumFractionalValue") or 0) // 2 if kind == "FRACTIONAL" else 0

    @cache
    def patches() -> dict[int, list[tuple[Plane, tuple[slice, ...], np.ndarray]]]:
        """By segment: each frame that holds some of it, with the box of that and its pixels."""
        if not planes():
            raise AutosegError(f"{path} gives its frames no position in the patient. Export it again.")
        found = defaultdict(list)
        for plane, frame in zip(planes(), frames_of(read_dataset(path, pixels=True)), strict=True):
            held = frame_of(dataset, plane.index)("ReferencedSegmentNumber")
            for number in np.unique(frame[frame > 0]).tolist() if kind == "LABELMAP" else [int(held or 0)]:
                inside = np.equal(frame.T, number) if kind == "LABELMAP" else np.greater(frame.T, least)
                if inside.any():
                    found[number].append((plane, box := bounding_box(inside), inside[box].copy()))
        return found

    def draw(number: int, grid: Grid) -> np.ndarray:
        mask, parts = np.zeros(grid.shape, bool), patches()[number]
        step = _step(planes(), grid)
        if sum(_stamp(mask, grid, step, *patch) for patch in parts) < len(parts) / 2:
            raise _outside(path)
        return mask

    numbered = ((int(item.SegmentNumber), str(item.get("SegmentLabel") or "")) for item in dataset.SegmentSequence)
    return [(name, number, partial(draw, number)) for number, name in numbered if number]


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


def _stamp(mask: np.ndarray, grid: Grid, step: np.ndarray, plane: Plane, box: Any, pixels: np.ndarray) -> bool:
    """Adds a frame's pixels to the mask, and tells whether they are within it."""
    affine = LPS @ plane.affine(step)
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
