"""The sections of a workspace's page on its dataset."""

from collections.abc import Iterator

import numpy as np

from autoseg.core.units import format_shape
from autoseg.plans.fingerprint import Fingerprint
from autoseg.reports.charts import chart
from autoseg.reports.html import Section, Table

_DEVIATIONS = 3.5  # robust ones, as Iglewicz and Hoaglin advise
_LEAST_RATIO = 1.5


def dataset_sections(fingerprint: Fingerprint) -> list[Section]:
    cases, labels = fingerprint.cases, fingerprint.labels
    spacings, shapes = np.array([case.spacing for case in cases]), np.array([case.shape for case in cases])
    unit, volume = ("pixels", 1) if fingerprint.pictures else ("ml", 1000)
    ranges = [
        [name, *(format_shape(measure(values, axis=0)) for measure in (np.min, np.median, np.max))]
        for name, values in (("spacing", spacings), ("voxels", shapes))
    ]
    channels = [
        [c.name, *(f"{value:.4g}" for value in (c.percentile_00_5, c.median, c.percentile_99_5, c.mean, c.std))]
        for c in fingerprint.channels
    ]
    facts = []
    for label in fingerprint.label_facts:
        sizes = f"{label.volume_mm3 / volume:,.1f}", f"{label.thickness_mm:.1f}"
        facts.append([labels.name_of(label.value), label.value, label.cases, *sizes, label.side or ""])
    section = Section("The dataset", f"{len(cases)} cases of {len(fingerprint.patients)} patients. Axes are z, y, x.")
    section.tables = [
        Table(["", "least", "median", "most"], ranges),
        Table(["foreground intensities", "0.5%", "median", "99.5%", "mean", "deviation"], channels),
        Table(["label", "value", "cases", f"median {unit}", "thickness", "side"], facts),
    ]
    measures = {"spacing in z": spacings[:, 0], "spacing in x": spacings[:, 2], "voxels": shapes.prod(axis=1)}
    across = 1 if fingerprint.pictures else 0
    section.charts = [chart("Sizes", "x", "zy"[across], {"": (shapes[:, 2], shapes[:, across])}, dots=True)]
    if not fingerprint.pictures:
        section.charts.append(chart("Spacings", "x, mm", "z, mm", {"": (spacings[:, 2], spacings[:, 0])}, dots=True))
    if all(case.intensity for case in cases):
        means, deviations = np.array([case.intensity for case in cases]).T
        section.charts.append(chart("Intensities", "mean", "deviation", {"": (means, deviations)}, dots=True))
        measures |= {"deviation of intensities": deviations}
    measures["labelled volume"] = np.array([case.labelled_mm3 / volume if case.is_complete else 0 for case in cases])
    rows = [[cases[n].name, name, *rest] for name, values in measures.items() for n, *rest in _outliers(values)]
    rows += [[case.name, "labelled volume", "0", ""] for case in cases if fingerprint.label_facts and not case.labels]
    text = f"Cases that lie {_DEVIATIONS} robust deviations and a factor of {_LEAST_RATIO} from the median"
    outliers = Section("Outliers", f"{text}{'.' if rows else ': none.'}")
    outliers.tables = [Table(["case", "in", "value", "median"], rows)] if rows else []
    return [section, outliers]


def _outliers(values: np.ndarray) -> Iterator[tuple[int, str, str]]:
    if len(kept := np.flatnonzero(values > 0)):
        off = np.abs(np.log(values[kept] / (median := np.median(values[kept]))))
        for number in kept[off > max(_DEVIATIONS * 1.4826 * np.median(off), np.log(_LEAST_RATIO))].tolist():
            yield number, f"{values[number]:.4g}", f"{median:.4g}"
