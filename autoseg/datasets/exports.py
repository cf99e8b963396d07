"""A hospital's export: DICOM series with their SEG or RTSTRUCT, in any folders."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from autoseg.core.errors import first_few
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.channels import modality_of
from autoseg.datasets.scans import Scan
from autoseg.io.dicom.headers import Instance, referenced_images
from autoseg.io.dicom.series import Series
from autoseg.io.dicom.tree import read_tree


def add_export(dataset: Dataset, *roots: Path) -> None:
    """Adds a case for each volume that a file of labels was drawn on."""
    tree, labels = read_tree(*roots or [dataset.root]), defaultdict[Series, list[Path]](list)
    by_uid, by_frame = defaultdict[str, list[Series]](list), defaultdict[str, list[Series]](list)
    for volume in tree.volumes:
        by_uid[volume.first.series].append(volume)
        by_frame[volume.first.frame_of_reference].append(volume)
    ours = [file for file in tree.labels if file.is_prediction and not dataset.description.predictions_as_labels]
    for file in (file for file in tree.labels if not file.is_prediction or not ours):
        found = [volume for uid in file.refers_to for volume in by_uid[uid]]
        if len(found := _drawn_on(file, found, by_frame[file.frame_of_reference])) == 1:
            labels[found[0]].append(file.path)
        else:
            named = ", ".join(file.refers_to) or "it names none"
            dataset.problems.append(
                f"{file.path} refers to {len(found)} of the dataset's volumes ({named}). "
                "Export it with the one series that it was drawn on."
            )
    if ours:
        (dataset.notes if labels else dataset.problems).append(
            f"Left out, as they are autoseg's own unedited predictions: {first_few([str(f.path) for f in ours])}. "
            'To train on them, write "predictions_as_labels": true in dataset.json.'
        )
    for volume, files in labels.items():
        scan = with_partners(volume, by_frame[volume.first.frame_of_reference], dataset.channels or ())
        dataset.cases.append(Case(scan, tuple(files)))
    used = {source for case in dataset.cases for source in case.scan.sources}
    if labels:
        dataset.unlabelled += [Scan(volume.name, (volume,)) for volume in tree.volumes if volume not in used]
        dataset.notes += [note for volume in tree.volumes if volume in used for note in volume.notes]
    dataset.problems += tree.problems


def _drawn_on(file: Instance, in_series: list[Series], in_frame: list[Series]) -> list[Series]:
    """Returns the volumes that fit a file of labels best: by its series, its images, or its frame of reference."""
    if len(in_series) == 1 or not (candidates := in_series or in_frame):
        return in_series
    images = Counter(referenced_images(file.path))  # echoes or phases, or a series that has a new UID
    counts = [sum(images[plane.uid] for plane in volume.planes) for volume in candidates]
    if file.refers_to and not in_series and not any(counts):
        return [volume for volume in candidates if not volume.first.series]
    return [volume for volume, count in zip(candidates, counts, strict=True) if count == max(counts)]


def with_partners(volume: Series, in_frame: Sequence[Series], channels: Sequence[str]) -> Scan:
    """Returns a scan with a volume for each channel, such as CT and PET, if the frame of reference has one of each."""
    modalities = list(map(modality_of, channels))
    if len(set(modalities) - {None}) == len(channels) > 1 and volume.first.frame_of_reference:
        others = [other for other in in_frame if other.first.modality != volume.first.modality]
        found = [[v for v in (volume, *others) if modality_of(v.first.modality) == wanted] for wanted in modalities]
        if all(len(volumes) == 1 for volumes in found):
            return Scan(found[0][0].name, tuple(volumes[0] for volumes in found))
    return Scan(volume.name, (volume,))
