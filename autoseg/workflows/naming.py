"""Where the labels of some masks get their names from, and which of them are the same label."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.progress import say
from autoseg.datasets.description import read_description
from autoseg.datasets.layouts import find_description
from autoseg.datasets.manifest import is_manifest
from autoseg.datasets.names import values_of
from autoseg.io.formats import format_of, read_mask
from autoseg.io.segments import is_unnamed
from autoseg.plans.labels import Labels
from autoseg.storage.outputs import Output
from autoseg.storage.workspace import Run, find_workspace
from autoseg.workflows.arguments import PathLike, to_path

Targets = Mapping[str, tuple[int, ...]]


def known_labels(workspace: PathLike | None, dataset_json: PathLike | None, masks: Path | None) -> Labels | None:
    """Returns the labels of that workspace or file, or else of a dataset.json in or beside the masks' folder."""
    if dataset_json is not None:
        return read_description(to_path(dataset_json))[1]
    if workspace is not None:
        return find_workspace(workspace).plan().labels
    if masks and (path := description_near(masks)):
        say(f"Taking the labels' names and regions from {path}.")
        return read_description(path)[1]
    return None


def description_near(masks: Path) -> Path | None:
    """Returns the dataset.json of a dataset, or the one beside a folder of its labels."""
    folder = (masks if masks.is_dir() else masks.parent).absolute()
    inside = find_description(folder) if masks.is_dir() or is_manifest(masks) else None
    return inside or (None if is_manifest(masks) else find_description(folder.parent))


def labels_in_receipt(mask: Path) -> Targets | None:
    """Returns the values by name that autoseg gave a mask of its own. A fold's model.json tells those of its masks."""
    if (run := Run(mask.resolve().parent.parent)).masks == mask.resolve().parent and run.model_file.is_file():
        return run.model().learnt.targets
    output = Output(mask, "")
    if (labels := output.labels()) or not (measures := output.measures()) or format_of(mask) == "dicom":
        return labels
    # An older receipt has the names in the order of their values, and each one's volume.
    with contextlib.suppress(AutosegError):
        volume = read_mask(mask)
        values, counts = np.unique(volume.data[volume.data > 0], return_counts=True)
        present = {name.rpartition(" (")[0]: amount for name, amount in measures.amounts.items() if amount}
        sizes = counts * (1 if volume.is_picture else volume.grid.voxel_ml)
        if len(present) == len(values) and np.allclose(list(present.values()), sizes, rtol=1e-3):
            return {name: (value,) for name, value in zip(present, values.tolist(), strict=True)}
    return None


def labels_of_mask(mask: Path, given: Labels | None) -> Labels | None:
    """Returns the labels that name a mask's values: its receipt's where that names any, and else those given."""
    targets = labels_in_receipt(mask) or {}
    if all(map(is_unnamed, targets)) or (given and targets.items() <= given.targets.items()):
        return given
    # A region of several values names none of them.
    single: dict[str, tuple[int, ...]] = {name: values for name, values in targets.items() if len(values) == 1}
    return Labels(targets=single) if single else None


def renumbering(given: Targets | None, scored: Labels | None) -> dict[int, int]:
    """Returns the values of `given` that `scored` has under another, by their names.

    A label that `scored` lacks becomes background if its value there is that of another one of `given`.
    """
    if not given or not scored:
        return {}
    # Of nested regions, each stands for the one value that it has beyond those inside it.
    rims = {
        name: set(values).difference(*(v for v in given.values() if set(v) < set(values)))
        for name, values in given.items()
    }
    named = {name: min(rim) for name, rim in rims.items() if len(rim) == 1 and not is_unnamed(name)}
    found = dict(zip(named, values_of(list(named), scored), strict=True))
    if scored.has_regions and all(set(given[n]) == set(scored.targets.get(n, given[n])) for n in given):
        return {}
    changes = {named[name]: new for name, new in found.items() if new}
    changes |= {named[name]: 0 for name, new in found.items() if not new and named[name] in found.values()}
    return {old: new for old, new in changes.items() if old != new}
