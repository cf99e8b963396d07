"""The sections of a page that show scores and masks. `report` and `evaluate --html` share them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import fmean

import numpy as np

from autoseg.core.colours import colour_of
from autoseg.core.errors import AutosegError
from autoseg.core.units import counted
from autoseg.datasets.scans import Scan, load_scan
from autoseg.evaluation.overlap import Evaluation
from autoseg.evaluation.pairs import Pair, read_pair
from autoseg.evaluation.scoring import as_scored, is_binary_pair
from autoseg.evaluation.summary import Spread, summarise
from autoseg.meshes.surface import coarse_surfaces
from autoseg.plans.labels import Labels, values_in
from autoseg.reports.html import Figure, Section, Table, render
from autoseg.reports.overlay import View, draw_overlay
from autoseg.reports.tables import HEADINGS

_WORST = 4
_MORE = {"volume_error": "volume error", "lesion_precision": "lesion precision", "lesion_recall": "lesion recall"}
_HEADINGS = {metric: HEADINGS[metric] for metric in ("dice", "hd95", "nsd")} | HEADINGS | _MORE
_METRICS_A_TABLE = 3


def evaluation_page(evaluation: Evaluation, view_of: Callable[[str], View]) -> bytes:
    return render("Evaluation", [scores_section("Scores", evaluation, {}), *case_sections(evaluation, view_of)])


def scores_section(title: str, evaluation: Evaluation, patients: Mapping[str, Hashable]) -> Section:
    metrics = [metric for metric in _HEADINGS if evaluation.mean.get(metric) is not None]
    summary, ending = summarise(evaluation, patients, metrics), " (region)" if evaluation.has_regions else ""

    def table(shown: Sequence[str]) -> Table:
        rows = [
            [
                name if spreads is summary.mean else name + ending,
                spreads["dice"].cases if spreads else 0,
                *(_describe(spreads[metric]) if metric in spreads else "-" for metric in shown),
            ]
            for name, spreads in summary.rows()
        ]
        return Table(["label", "cases", *(_HEADINGS[metric] for metric in shown)], rows)

    text = (
        f"Means ± standard deviations over {counted(len(evaluation.labels), 'case')}, with 95% bootstrap intervals "
        f"over {'patients' if patients else 'cases'}. A few give an interval that is too narrow."
    )
    if evaluation.tolerance_mm is not None:
        text += f" Distances are in mm and volumes in ml, or in pixels. NSD allows {evaluation.tolerance_mm:g}."
    starts = range(0, len(metrics), _METRICS_A_TABLE)
    return Section(title, text, tables=[table(metrics[start : start + _METRICS_A_TABLE]) for start in starts])


def _describe(spread: Spread) -> str:
    deviation = "" if spread.deviation is None else f" ± {spread.deviation:.3f}"
    return f"{spread.mean:.3f}{deviation}" + (" ({:.3f} to {:.3f})".format(*spread.interval) if spread.interval else "")


def case_sections(evaluation: Evaluation, view_of: Callable[[str], View]) -> list[Section]:
    """Returns sections on the worst cases, the surfaces of a typical one, and every case's Dice."""
    dices = {case: [scores["dice"] for scores in labels.values()] for case, labels in evaluation.targets.items()}
    means = {case: fmean(known) for case, dice in dices.items() if (known := [d for d in dice if d is not None])}
    ranked, values = sorted(means, key=means.__getitem__), list(map(int, evaluation.names))
    legend = [(name, "#{:02x}{:02x}{:02x}".format(*colour_of(n))) for n, name in enumerate(evaluation.names.values())]
    text = "Predictions are filled and references outlined, where they differ most."
    worst = Section("The worst cases", text, legend)
    sections = [worst]
    try:
        for case in ranked[:_WORST]:
            view = view_of(case)
            shown = values if set(values_in(view.mask)) <= set(values) else ()
            worst.figures.append(Figure(f"{case}: Dice {means[case]:.3f}", draw_overlay(view, shown)))
        if ranked and 1 not in (view := view_of(typical := ranked[len(ranked) // 2])).grid.shape:
            sections += _mesh_section(typical, view, values, legend)
    except AutosegError as error:
        worst.text += f" Not all can be shown: {error}"
    rows = [
        [case, *("-" if d is None else f"{d:.3f}" for d in dices[case])] for case in (*ranked, *dices.keys() - means)
    ]
    return [*sections, Section("Dice of every case", tables=[Table(["case", *evaluation.target_means], rows)])]


def _mesh_section(case: str, view: View, values: list[int], legend: list[tuple[str, str]]) -> list[Section]:
    if not (surfaces := coarse_surfaces(view.mask, view.grid)):
        return []
    points = np.concatenate([surface.vertices for surface in surfaces.values()])
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    radius = np.linalg.norm(points - centre, axis=1).max()
    meshes = [
        {
            "colour": colour_of(values.index(value) if value in values else 0),
            "vertices": np.rint((surface.vertices - centre) * 1000 / radius).astype(int).ravel().tolist(),
            "faces": surface.faces.ravel().tolist(),
        }
        for value, surface in surfaces.items()
    ]
    text = f"The prediction for {case}, the median case. Drag to turn it."
    return [Section("In three dimensions", text, legend, meshes=meshes)]


def view_of_pair(pair: Pair, scan: Scan | None, labels: Labels | None) -> View:
    on, truth, prediction = read_pair(pair, labels)
    reference, prediction = truth.beside(prediction)
    image = load_scan(scan, None) if scan else None
    background = image.data if image and image.grid.matches(on.grid) else None
    binary = is_binary_pair(on, labels, reference, prediction)
    reference, prediction = as_scored(reference, prediction, labels, binary=binary)
    return View(on.grid, background, prediction, reference, on.is_picture)
