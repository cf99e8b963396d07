"""A case's labels as a model sees them, and which files a model was made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.volume import Volume, bounding_box
from autoseg.datasets.cases import Case
from autoseg.datasets.names import numbered, values_of
from autoseg.datasets.scans import load_scan
from autoseg.io.faults import reading
from autoseg.io.formats import read_mask
from autoseg.io.placement import Placement, place
from autoseg.io.segments import read_segments
from autoseg.plans.labels import Labels, values_in
from autoseg.plans.model import ModelSpec


@dataclass(frozen=True)
class Reference:
    """Labels on a scan's canonical grid. `unknown` are the values of those that nobody contoured in this case."""

    mask: np.ndarray
    unknown: tuple[int, ...] = ()
    placement: Placement = "same"
    palette: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def beside(self, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both masks for scoring: the prediction without the labels that cannot be judged."""
        return self.mask, prediction * ~np.isin(prediction, self.unknown) if self.unknown else prediction


def read_reference(paths: Sequence[Path], on: Volume, labels: Labels | None) -> Reference:
    """Named segments take their values from `labels`, or else keep their numbers. The smaller wins an overlap."""
    if (segments := read_segments(paths[0])) is None:
        label = read_mask(paths[0])
        mask, placement = place(label, on)
        return Reference(mask, (), placement, label.palette)
    found = [(paths[0], part) for part in segments] + [(p, part) for p in paths[1:] for part in read_segments(p) or ()]
    names = [segment.name for _, segment in found]
    values = values_of(names, labels) if labels else [numbered(part.name) or part.number for _, part in found]
    chosen = [(value, path, segment) for value, (path, segment) in zip(values, found, strict=True) if value]
    holders: dict[int, Path] = {}
    for value, path, segment in chosen:
        if holders.setdefault(value, path) != path:
            raise AutosegError(f"{path} and {holders[value]} both hold '{segment.name}'. Keep one.")
    if names and not chosen:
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
    return Reference(mask, tuple(sorted(unknown)))


def load_case(case: Case, model: ModelSpec) -> tuple[Volume, Reference]:
    scan = load_scan(case.scan, model.preparation.channel_names, model.admit)
    return scan, load_reference(case, scan, model)


def load_reference(case: Case, on: Volume, model: ModelSpec) -> Reference:
    """The labels that the model learns, on the grid of the case's scan or of a mask of it."""
    labels, reference = model.labels, read_reference(case.labels, on, model.labels)
    mask, unknown = reference.mask, reference.unknown
    if labels.alias is not None:
        mask = np.where(mask == labels.alias, labels.values[0], mask)
    if served := model.configuration.served_label:
        labels.check_declared(values_in(mask), case.label)
        mask, unknown = labels.isolate(mask, served), tuple(set(unknown) & set(model.learnt.values))
    return replace(reference, mask=mask, unknown=unknown)
