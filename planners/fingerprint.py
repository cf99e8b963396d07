"""The fingerprint of a dataset, from one look at each of its cases."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.datasets.layouts import Dataset
from autoseg.datasets.splits import join_patients
from autoseg.planners.label_facts import summarise_labels
from autoseg.planners.looks import Look
from autoseg.plans.fingerprint import CaseFacts, ChannelFacts, Fingerprint
from autoseg.plans.labels import Labels
from autoseg.plans.preparation import FAT_HU

_NOBODY = ("", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none")  # what anonymisers give everyone


def patients_of(dataset: Dataset, looks: Sequence[Look], groups: Mapping[str, str]) -> list[tuple[str, ...]]:
    copies = {look.case.name: look.content for look in looks if look.content}
    ids = {look.case.name: look.patient for look in looks if (look.patient or "").lower() not in _NOBODY}
    return join_patients([case.name for case in dataset.cases], groups, copies, ids)


def take_fingerprint(
    dataset: Dataset,
    looks: Sequence[Look],
    labels: Labels,
    patients: Sequence[tuple[str, ...]],
    modality: Sequence[str] | None,
) -> Fingerprint:
    blobs = [
        {labels.values[0] if v == labels.alias else v: blob for v, blob in look.blobs.items() if v != labels.ignore}
        for look in looks
    ]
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
                "labelled_mm3": sum(blob.volume_mm3 for blob in found.values()),
                "intensity": look.intensity,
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


def _channels(dataset: Dataset, looks: Sequence[Look], modality: Sequence[str] | None) -> tuple[ChannelFacts, ...]:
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
        elif dataset.channels and count > 1 and any(case.scan.channels for case in dataset.cases):
            name, source = dataset.channels[number], "the files name their channels"
        elif modality:
            name, source = modality[number % len(modality)], "given with --modality"
        elif dataset.channels:
            name, source = dataset.channels[number], "from dataset.json or the files' names"
        elif count == 1 and looks[0].modality not in (None, "OT"):
            name, source = str(looks[0].modality), "from DICOM"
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
