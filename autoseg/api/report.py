"""`autoseg report`."""

import contextlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.files import write_bytes
from autoseg.core.progress import say
from autoseg.core.units import format_shape
from autoseg.datasets.layouts import Case, open_dataset
from autoseg.datasets.references import load_case, read_reference
from autoseg.datasets.scans import load_scan, name_of
from autoseg.io.formats import list_images
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.plan import Plan
from autoseg.reports.charts import chart
from autoseg.reports.dataset import dataset_sections
from autoseg.reports.html import Figure, Section, Table, render
from autoseg.reports.overlay import View, draw_heat, draw_overlay
from autoseg.reports.page import case_sections, scores_section
from autoseg.reports.tables import decisions_of, describe_selection
from autoseg.storage.results import check_replaceable
from autoseg.storage.runs import best_family, current_selection, validation_of
from autoseg.storage.workspace import Run, find_workspace
from autoseg.workflows.arguments import PathLike, to_path


def report(output: PathLike | None = None, *, workspace: PathLike | None = None) -> Path:
    """Writes one self-contained page on a workspace, by default as its report.html, and returns its path."""
    space = find_workspace(workspace)
    path = space.root / "report.html" if output is None else to_path(output)
    check_replaceable(path, "html")
    plan, fingerprint, selection = space.plan(), space.fingerprint(), current_selection(space)

    @cache
    def cases() -> dict[str, Case]:
        return {case.name: case for case in open_dataset(Path(plan.dataset)).cases} if plan.dataset else {}

    def case_of(name: str) -> Case:
        if name not in cases():
            raise AutosegError(f"The case {name} is not in the plan's dataset.")
        return cases()[name]

    planned = Section("The plan", describe_selection(selection, plan.labels) if selection else "")
    planned.tables = [Table(["decision", "choice", "reason"], decisions_of(plan))]
    try:
        planned.figures = [_patch_figure(plan, case_of(_typical(fingerprint)))]
    except AutosegError as error:
        planned.text += f" The patch cannot be drawn: {error}"
    sections = [*dataset_sections(fingerprint), planned, *_curves(space.runs())]

    validated = [run for run in space.runs() if run.finished and run.scores_file.exists()]
    names = dict.fromkeys(
        [*(selection.members if selection else ()), plan.default, *(r.configuration for r in validated)]
    )
    families = [best_family(space, own) for name in names if (own := [r for r in validated if r.configuration == name])]
    patients = {case.name: case.patient for case in fingerprint.cases}
    for runs in reversed(families):  # the chosen one last, above its cases
        title = f"Validation of {runs[0].configuration}, fold {', '.join(run.fold for run in runs)}"
        sections.append(scores_section(title, validation_of(runs), patients))
    if families:
        model = families[0][0].model()
        masks = {name_of(mask): mask for run in families[0] for mask in list_images(run.masks)}

        def view_of(name: str) -> View:
            scan, reference = load_case(case_of(name), model)
            if name not in masks:
                raise AutosegError(f"The validation mask of {name} has gone.")
            pair = reference.beside(read_reference([masks[name]], scan, None).mask)
            truth, prediction = model.labels.without_ignored(*pair)
            return View.of(scan, prediction, truth)

        sections += case_sections(validation_of(families[0]), view_of)
    attending = [r for r in space.runs() if r.finished and r.model().configuration.network.name == "attention-unet"]
    with contextlib.suppress(AutosegError):  # the dataset has gone, as the plan's section says
        sections += _attention(attending, case_of(_typical(fingerprint))) if attending else []
    write_bytes(path, render(plan.name, sections))
    say(f"Wrote {path}.")
    return path


def _typical(fingerprint: Fingerprint) -> str:
    """Of median size, among the cases with the most labels."""
    most = max(len(case.labels) for case in fingerprint.cases)
    cases = sorted((c for c in fingerprint.cases if len(c.labels) == most), key=lambda c: np.dot(c.shape, c.spacing))
    return cases[len(cases) // 2].name


def _patch_figure(plan: Plan, case: Case) -> Figure:
    scan, chosen = load_scan(case.scan, plan.preparation.channel_names), plan.configurations[plan.default]
    order = plan.preparation.axes_for(scan.grid, len(chosen.spacing))
    patch_mm = np.multiply(chosen.tile, chosen.spacing_for(tuple(scan.grid.spacing[axis] for axis in order)))
    view = View.of(scan, read_reference(case.labels, scan, plan.labels).mask)
    caption = f"The patch of {plan.default}, {format_shape(chosen.patch_size)} voxels, on {case.name} and its labels."
    return Figure(caption, draw_overlay(view, plan.labels.values, patch_mm[np.argsort(order)].tolist()))


def _attention(runs: Sequence[Run], case: Case) -> list[Section]:
    from autoseg.inference.attention import attention_planes  # with torch

    figures = []
    for run in {run.configuration: run for run in reversed(runs)}.values():
        scan, reference = load_case(case, run.model())
        if found := attention_planes(run, scan, reference.mask):
            png = draw_heat(found[0], list(found[1].values()), is_picture=scan.is_picture)
            figures.append(Figure(f"{run.configuration}, fold {run.fold}: the image, {', '.join(found[1])}.", png))
    text = f"One tile of {case.name}. Each map runs from blue at its least to red at its most."
    return [Section("Attention", text, figures=figures)] if figures else []


def _curves(runs: Sequence[Run]) -> list[Section]:
    charts = []
    for name in dict.fromkeys(run.configuration for run in runs):
        series = {}
        for run in (run for run in runs if run.configuration == name):
            for kind, points in run.curves().series.items():
                if kind != "learning rate" and points:
                    series[f"fold {run.fold}, {kind}"] = [step for step, _ in points], [value for _, value in points]
        charts += [chart(name, "step", "loss", series)] if series else []
    return [Section("Learning curves", "Dice with cross-entropy is perfect at -1.", charts=charts)] if charts else []
