"""The fingerprint of a dataset, from one parallel pass over its files."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from autoseg.datasets.labels import MAX_LABELS, Labels, is_binary, values_in
from autoseg.datasets.layouts import Case, Dataset
from autoseg.datasets.scans import load_scan
from autoseg.datasets.splits import join_patients
from autoseg.errors import AutosegError, first_few, several
from autoseg.images.formats import read_mask
from autoseg.images.placement import Placement, place
from autoseg.images.volume import bounding_box, box_shape
from autoseg.parallel import map_cases
from autoseg.planners.label_facts import Blob, measure_labels, summarise_labels
from autoseg.plans.fingerprint import CaseFacts, ChannelFacts, Fingerprint
from autoseg.plans.preparation import FAT_HU
from autoseg.reports.progress import say

_SAMPLES = 2_000_000  # foreground voxels, over the whole dataset


@dataclass(frozen=True)
class _Look:
    """What one reading of a case yields."""

    case: Case
    picture: bool
    spacing: tuple[float, ...]
    shape: tuple[int, ...]
    shape_after_crop: tuple[int, ...]
    content: str | None
    samples: np.ndarray  # (channel, sample)
    low: np.ndarray  # each channel's second percentile
    blobs: dict[int, Blob]
    outside_crop: set[int]
    placement: Placement
    palette: dict[int, tuple[int, ...]]


def take_fingerprint(dataset: Dataset, groups: Mapping[str, str], modality: Sequence[str] | None) -> Fingerprint:
    per_case = min(_SAMPLES // len(dataset.cases), 50_000) + 1
    looks = map_cases("Reading the dataset", lambda case: _look(case, dataset, per_case), dataset.cases)
    _check_alike(looks)
    _check_palettes(looks)
    _report_placement(looks)
    labels = _labels(dataset, looks)
    blobs = [
        {labels.values[0] if v == labels.alias else v: blob for v, blob in look.blobs.items() if v != labels.ignore}
        for look in looks
    ]
    if not any(blobs):
        raise AutosegError(f"Every label file of {dataset.root} is empty: there is nothing to learn.")
    copies = {look.case.name: look.content for look in looks if look.content}
    patients = join_patients([case.name for case in dataset.cases], groups, copies)
    patient_of = {name: number for number, patient in enumerate(patients) for name in patient}
    cases = (
        CaseFacts.model_validate(
            {
                "name": look.case.name,
                "patient": patient_of[look.case.name],
                "spacing": look.spacing,
                "shape": look.shape,
                "shape_after_crop": look.shape_after_crop,
                "labels": sorted(found),
            }
        )
        for look, found in zip(looks, blobs, strict=True)
    )
    return Fingerprint(
        cases=tuple(cases),
        channels=_channels(dataset, looks, modality),
        labels=labels,
        label_facts=summarise_labels(blobs),
        pictures=looks[0].picture,
        median_share_after_crop=float(np.median([prod(x.shape_after_crop) / prod(x.shape) for x in looks])),
        foreground_outside_crop=any(look.outside_crop - {labels.ignore} for look in looks),
    )


def _look(case: Case, dataset: Dataset, samples: int) -> _Look:
    scan = load_scan(case.scan, dataset.channels)
    label = read_mask(case.label)
    mask, placement = place(label, scan)
    values = values_in(mask)
    if len(values) > MAX_LABELS:
        raise AutosegError(f"{case.label} holds {len(values):,} values; labels may have {MAX_LABELS}. Is it an image?")
    crop = bounding_box((scan.data != 0).any(axis=0))
    box = bounding_box(mask != 0)
    outside: set[int] = set()
    if values and any(b.start < c.start or b.stop > c.stop for b, c in zip(box, crop, strict=True)):
        beyond = mask.copy()
        beyond[crop] = 0
        outside = set(values_in(beyond))
    ignore = (dataset.labels and dataset.labels.ignore) or 0
    foreground = np.flatnonzero((mask[box] != 0) & (mask[box] != ignore))
    chosen = np.random.default_rng(0).choice(foreground, samples if len(foreground) else 0)
    sparse = scan.data[(slice(None), *(slice(None, None, 1 + size // 48) for size in mask.shape))]
    return _Look(
        case=case,
        picture=scan.is_picture,
        spacing=scan.grid.spacing,
        shape=scan.grid.shape,
        shape_after_crop=box_shape(crop),
        content=_content(scan.data),
        samples=np.stack([channel[box][np.unravel_index(chosen, box_shape(box))] for channel in scan.data]),
        low=np.percentile(sparse.reshape(len(sparse), -1), 2, axis=1),
        blobs=measure_labels(mask, box, scan.grid.spacing),
        outside_crop=outside,
        placement=placement,
        palette=label.palette,
    )


def _content(data: np.ndarray) -> str | None:
    """The same for copies of a scan, whatever their type and axis order. Blank scans are no one's copies."""
    if data.min() == data.max():
        return None
    content = hashlib.sha256(str(data.shape).encode())
    for channel in data:
        for start in range(0, len(channel), 8):
            content.update(np.ascontiguousarray(channel[start : start + 8], np.float32).data)
    return content.hexdigest()


def _check_alike(looks: Sequence[_Look]) -> None:
    if odd := next((look for look in looks if look.picture != looks[0].picture), None):
        raise AutosegError(f"{odd.case.name} and {looks[0].case.name} are a picture and a volume. Use one kind.")
    counts = Counter(len(look.samples) for look in looks)
    if len(counts) > 1 and not (looks[0].picture and set(counts) == {1, 3}):
        usual = max(counts, key=lambda count: (counts[count], count))
        problems = [
            f"{look.case.name} {'lacks' if found < usual else 'has the extra'} channel {min(found, usual):04d}"
            for look in looks
            if (found := len(look.samples)) != usual
        ]
        raise several(f"Most cases have {usual} channels, and all must have the same:", problems)


def _check_palettes(looks: Sequence[_Look]) -> None:
    """A palette made anew for each file gives a colour another index wherever a colour is missing."""
    first: dict[int, _Look] = {}
    for look in looks:
        for index, colour in look.palette.items():
            if (other := first.setdefault(index, look)).palette[index] != colour:
                raise AutosegError(
                    f"{look.case.label} and {other.case.label.name} give the label {index} different colours. "
                    "Save the masks as RGB, or all with one palette."
                )


def _report_placement(looks: Sequence[_Look]) -> None:
    notes = {
        "lost header": "Labels without a header take their image's geometry",
        "resampled": "Labels on another grid than their image are placed by world position",
    }
    for placement, note in notes.items():
        if names := [look.case.name for look in looks if look.placement == placement]:
            say(f"{note}: {first_few(names, most=1)}.")


def _labels(dataset: Dataset, looks: Sequence[_Look]) -> Labels:
    found = {value for look in looks for value in look.blobs}
    binary = looks[0].picture and is_binary(look.blobs for look in looks)
    if dataset.labels is None and not 0 < len(found) <= MAX_LABELS:
        raise AutosegError(
            f"The label files of {dataset.root} hold {len(found)} labels. There must be 1 to {MAX_LABELS}."
        )
    labels = dataset.labels or Labels.from_values([max(found)] if binary else found)
    if binary and labels.values in ((1,), (255,)) and labels.ignore is None:
        labels = labels.but(alias=256 - labels.values[0])
    problems = []
    for look in looks:
        try:
            labels.check_declared(look.blobs, look.case.label)
        except AutosegError as error:
            problems.append(str(error))
    if problems:
        raise several(f"{len(problems)} of {len(looks)} cases have labels that are not declared:", problems)
    return labels


def _channels(dataset: Dataset, looks: Sequence[_Look], modality: Sequence[str] | None) -> tuple[ChannelFacts, ...]:
    count = max(len(look.samples) for look in looks)
    if modality and len(modality) not in (1, count):
        raise AutosegError(f"--modality names {len(modality)} channels, but the scans have {count}.")
    facts = []
    for number in range(count):
        # A grey picture among coloured ones stands for all three channels.
        samples = np.concatenate([look.samples[number % len(look.samples)] for look in looks], dtype=np.float64)
        lows = np.array([look.low[number % len(look.low)] for look in looks])
        low, median, high = np.percentile(samples, (0.5, 50, 99.5))
        if looks[0].picture and count == 3 and not dataset.channels:
            name, source = "RGB"[number], "the pictures are in colour"
        elif modality:
            name, source = modality[number % len(modality)], "given with --modality"
        elif dataset.channels:
            name, source = dataset.channels[number], "from dataset.json"
        elif -3100 < np.median(lows) < FAT_HU and -1000 < median < 2000:
            name, source = "CT", "the intensities are Hounsfield units"
        else:
            name, source = "grey" if looks[0].picture else "MR", "the intensities are not Hounsfield units"
        facts.append(
            ChannelFacts(
                name=name,
                source=source,
                mean=samples.mean(),
                std=samples.std(),
                median=median,
                percentile_00_5=low,
                percentile_99_5=high,
                always_negative=bool((lows < FAT_HU).all()),
            )
        )
    return tuple(facts)
