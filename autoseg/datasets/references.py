"""A case's labels as a model sees them, and which files a model was made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.volume import Grid, Volume, bounding_box
from autoseg.datasets.annotation import Annotation
from autoseg.datasets.cases import Case
from autoseg.datasets.names import values_of
from autoseg.datasets.scans import Scan, load_scan
from autoseg.datasets.slices import Slices
from autoseg.datasets.smoothed import sharpened
from autoseg.io.dicom.series import Series
from autoseg.io.dicom.tree import read_tree
from autoseg.io.faults import reading
from autoseg.io.formats import LabelFile, OrganFile, format_of, open_source, path_of, read_mask
from autoseg.io.placement import Placement, place
from autoseg.io.segments import read_segments
from autoseg.plans.labels import Labels, values_in
from autoseg.plans.model import ModelSpec


@dataclass(frozen=True)
class Reference:
    """Labels on a scan's canonical grid. `unknown` are the values of those that the case was not annotated for."""

    mask: np.ndarray
    unknown: tuple[int, ...] = ()
    placement: Placement = "same"
    palette: dict[int, tuple[int, ...]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what was assumed in reading it
    slices: Slices | None = None  # where only some are annotated
    labels: Labels | None = None  # that it was read for

    def on_slices(self, prediction: np.ndarray) -> np.ndarray:
        """Returns a mask without what lies on slices that are not annotated."""
        return prediction * self.slices.voxels if self.slices else prediction

    def beside(self, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns both masks for a picture: the prediction without what cannot be judged.

        An unknown region gives way to the known one around it, so that a tumour leaves no hole in its organ.
        """
        shown = self.on_slices(prediction)
        painted, targets = (self.labels.painted, self.labels.targets) if self.labels else ({}, {})
        for value in self.unknown:
            around = [paint for name, paint in painted.items() if value in targets[name] and paint not in self.unknown]
            shown = np.where(shown == value, around[-1] if around else 0, shown)
        return self.mask, shown

    def as_stated(self, annotation: Annotation, grid: Grid, path: Path) -> "Reference":
        """Returns the reference with the labels and slices that its case says it was annotated for."""
        reference, labels = self, self.labels
        if annotation.labels and labels:
            reference = replace(reference, unknown=annotation.unknown(labels, values_in(self.mask), path))
        if annotation.slices:
            labelled = (self.mask != 0) & (self.mask != ((labels and labels.ignore) or 0))
            reference = replace(reference, slices=annotation.slices.locate(labelled, grid, path))
        return reference


def read_reference(files: Sequence[LabelFile], on: Volume, labels: Labels | None) -> Reference:
    """Named segments take their values from `labels`, or else keep their numbers. The smaller wins an overlap."""
    if (segments := read_segments(files[0])) is None:
        return place_map(read_mask(path_of(files[0])), on, labels)
    paths = list(map(path_of, files))
    found = [(paths[0], part) for part in segments]
    found += [(path_of(file), part) for file in files[1:] for part in read_segments(file) or ()]
    names, numbers = [segment.name for _, segment in found], [segment.number for _, segment in found]
    values = values_of(names, labels, numbers) if labels else [number or None for number in numbers]
    chosen = [(value, path, segment) for value, (path, segment) in zip(values, found, strict=True) if value]
    holders: dict[int, Path] = {}
    for value, path, segment in chosen:
        if holders.setdefault(value, path) != path:
            raise AutosegError(f"{path} and {holders[value]} both hold '{segment.name}'. Keep one.")
    if names and not chosen and not isinstance(files[0], OrganFile):
        raise AutosegError(f"{paths[0]} holds only {first_few(names)}, and none is a label. Add them to dataset.json.")
    drawn = []
    for value, path, segment in chosen:
        with reading(path):
            inside = segment.draw(on)
        if count := np.count_nonzero(inside):
            drawn.append((count, value, box := bounding_box(inside), inside[box].copy()))
    mask = np.zeros(on.grid.shape, np.min_scalar_type(max((value for value, _, _ in chosen), default=0)))
    for _, value, box, inside in sorted(drawn, key=lambda patch: (-patch[0], patch[1])):
        mask[box][inside] = value
    unknown = set(labels.mask_values[1:].tolist() if labels else ()) - {value for value, _, _ in chosen}
    return Reference(mask, tuple(sorted(unknown)), notes=_frame_notes(paths, on), labels=labels)


def place_map(label: Volume, on: Volume, labels: Labels | None) -> Reference:
    """Returns a plain map of values on the grid of `on`. Grey edges of a black and white mask are cut at a half."""
    sharp = sharpened(label.data[0]) if not labels or labels.values in ((1,), (255,)) else None
    if sharp is not None:
        label = replace(label, data=np.minimum(sharp, labels.values[0] if labels else 255)[None])
    mask, placement = place(label, on)
    notes = () if sharp is None else ("Black and white masks with grey edges are cut at half their height",)
    return Reference(mask, (), placement, label.palette, notes, labels=labels)


def _frame_notes(paths: Sequence[Path], on: Volume) -> tuple[str, ...]:
    frame = on.header.first.frame_of_reference if isinstance(on.header, Series) else ""
    files = read_tree(*paths).labels if frame and format_of(paths[0]) == "dicom" else []
    if any(file.frame_of_reference not in ("", frame) for file in files):
        return ("Labels that name their series but another frame of reference are taken to lie in the series'",)
    return ()


def as_series(mask: Volume, scan: Scan) -> Volume:
    """Gives a mask the header of its scan's DICOM series, if it is on that one's grid.

    Labels are drawn in the series' own slices, which the mask of an uneven one does not know.
    """
    sources = [] if isinstance(mask.header, Series) else [s for s in scan.sources if format_of(s) == "dicom"]
    for opened in map(open_source, sources):
        if opened.grid.matches(mask.grid):
            return replace(mask, grid=opened.grid, header=opened.header)
    return mask


def load_case(case: Case, model: ModelSpec) -> tuple[Volume, Reference]:
    scan = load_scan(case.scan, model.preparation.channel_names, model.admit)
    return scan, load_reference(case, scan, model)


def load_reference(case: Case, on: Volume, model: ModelSpec) -> Reference:
    """The labels that the model learns, on the grid of the case's scan or of a mask of it."""
    labels, on = model.labels, as_series(on, case.scan)
    reference = read_reference(case.labels, on, labels).as_stated(case.annotation, on.grid, case.label)
    mask, unknown = reference.mask, reference.unknown
    if labels.alias is not None:
        mask = np.where(mask == labels.alias, labels.values[0], mask)
    if served := model.configuration.served_label:
        labels.check_declared(values_in(mask), case.label)
        mask, unknown = labels.isolate(mask, served), tuple(set(unknown) & set(model.learnt.values))
    return replace(reference, mask=mask, unknown=unknown, labels=model.learnt)
