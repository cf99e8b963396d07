"""The fingerprint of a dataset, from the statistics of its cases."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.datasets.cases import Dataset
from autoseg.datasets.channels import channel_key, is_generic, modality_of
from autoseg.datasets.splits import join_patients
from autoseg.images.landmarks import overlapping
from autoseg.planners.case_statistics import CaseStatistics
from autoseg.planners.label_facts import LabelInCase, summarise_labels
from autoseg.plans.fingerprint import CaseFacts, ChannelFacts, Fingerprint
from autoseg.plans.labels import Labels
from autoseg.plans.preparation import FAT_HU

_AIR_HU = -850


def patients_of(
    dataset: Dataset, statistics: Sequence[CaseStatistics], groups: Mapping[str, str]
) -> list[tuple[str, ...]]:
    copies = {stats.case.name: stats.content for stats in statistics if stats.content}
    ids = {stats.case.name: stats.patient for stats in statistics if stats.patient}
    shown = {case.name: case.patient for case in dataset.cases if case.patient}
    crops = map(dict.fromkeys, overlapping({stats.case.name: stats.record.landmarks for stats in statistics}))
    return join_patients([case.name for case in dataset.cases], groups, copies, ids, shown, *crops)


def take_fingerprint(
    dataset: Dataset,
    statistics: Sequence[CaseStatistics],
    labels: Labels,
    patients: Sequence[tuple[str, ...]],
    modality: Sequence[str] | None,
) -> Fingerprint:
    label_stats = [_learnt_labels(stats, labels) for stats in statistics]
    excused = Counter(
        value
        for stats, found in zip(statistics, label_stats, strict=True)
        for value in (labels.values if stats.slices else labels.unjudged(stats.unknown)[0])
        if value not in found
    )
    patient_of = {name: number for number, patient in enumerate(patients) for name in patient}
    cases = (
        CaseFacts.model_validate(
            {key: getattr(stats, key) for key in ("spacing", "shape", "shape_after_crop", "intensity", "record")}
            | {"name": stats.case.name, "patient": patient_of[stats.case.name], "labels": sorted(found)}
            | {"labelled_mm3": sum(label.volume_mm3 for label in found.values())}
            | {"volumes_mm3": {value: label.volume_mm3 for value, label in found.items()}}
            | {"unknown": stats.unknown, "sparse": stats.slices is not None}
        )
        for stats, found in zip(statistics, label_stats, strict=True)
    )
    return Fingerprint(
        cases=tuple(cases),
        channels=_channels(dataset, statistics, modality),
        labels=labels,
        label_facts=summarise_labels(label_stats, excused),
        pictures=statistics[0].picture,
        median_share_after_crop=float(np.median([prod(x.shape_after_crop) / prod(x.shape) for x in statistics])),
        foreground_outside_crop=any(stats.outside_crop - {labels.ignore} for stats in statistics),
        declared_channels=tuple(dataset.description.channels),
    )


def _learnt_labels(stats: CaseStatistics, labels: Labels) -> dict[int, LabelInCase]:
    found = {value: label for value, label in stats.label_stats.items() if value != labels.ignore}
    return {labels.values[0] if value == labels.alias else value: label for value, label in found.items()}


def _channels(
    dataset: Dataset, statistics: Sequence[CaseStatistics], modality: Sequence[str] | None
) -> tuple[ChannelFacts, ...]:
    count = max(len(stats.samples) for stats in statistics)
    if modality and len(modality) not in (1, count):
        raise AutosegError(f"--modality names {len(modality)} channels, but the scans have {count}.")
    facts = []
    for number in range(count):
        # A grey picture among coloured ones stands for all three channels.
        samples = np.concatenate([stats.samples[number % len(stats.samples)] for stats in statistics], dtype=np.float64)
        lows = np.array([stats.low[number % len(stats.low)] for stats in statistics])
        low, median, high = np.percentile(samples, (0.5, 50, 99.5))
        is_hounsfield = bool(-3100 < np.median(lows) < FAT_HU and -1000 < median < 2000)
        given = modality[number % len(modality)] if modality else None
        if statistics[0].picture and count == 3 and not dataset.channels:
            name, source = "RGB"[number], "the pictures are in colour"
        elif dataset.channels and count > 1 and any(case.scan.channels for case in dataset.cases):
            name, source = dataset.channels[number], "the files name their channels"
        elif given:
            name, source = given, "given with --modality"
        elif dataset.channels:
            name, source = dataset.channels[number], "from dataset.json or the files' names"
        elif count == 1 and statistics[0].modality not in (None, "OT"):
            name, source = str(statistics[0].modality), "from DICOM"
        elif is_hounsfield:
            name, source = "CT", "the intensities are Hounsfield units"
        else:
            name, source = "grey" if statistics[0].picture else "MR", "the intensities are not Hounsfield units"
        is_ct = channel_key(given) == "ct" if given else is_hounsfield and _may_be_ct(name, lows)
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
                hounsfield=is_ct and channel_key(name) != "ct" and not dataset.description.channels,
            )
        )
    return tuple(facts)


def _may_be_ct(name: str, lows: np.ndarray) -> bool:
    """A name such as `arterial` needs air in every scan too, as an MR's subtraction image also goes below zero."""
    if modality := modality_of(name):
        return modality == "CT"
    return is_generic(name) or "CT" in map(modality_of, re.split(r"[\W_]", name)) or bool((lows < _AIR_HU).all())
