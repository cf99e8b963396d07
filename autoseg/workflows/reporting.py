"""The sections of a workspace's page."""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.units import format_shape
from autoseg.datasets.layouts import Case, open_dataset
from autoseg.datasets.references import load_case, read_reference
from autoseg.datasets.scans import load_scan, name_of
from autoseg.io.formats import list_images
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.plan import Plan
from autoseg.reports.charts import chart
from autoseg.reports.dataset import dataset_sections
from autoseg.reports.html import Figure, Section, Table
from autoseg.reports.overlay import View, draw_heat, draw_overlay
from autoseg.reports.page import case_sections, scores_section
from autoseg.reports.tables import decisions_of, describe_selection
from autoseg.storage.runs import best_family, current_selection, validation_of
from autoseg.storage.workspace import Run, Workspace


class WorkspacePage:
    def __init__(self, space: Workspace) -> None:
        self._space, self._plan, self._fingerprint = space, space.plan(), space.fingerprint()
        self._selection = current_selection(space)

    def sections(self) -> list[Section]:
        runs = self._space.runs()
        sections = [*dataset_sections(self._fingerprint), self._decisions(), *_curves(runs), *self._validation()]
        if attending := [r for r in runs if r.finished and r.model().configuration.network.name == "attention-unet"]:
            with contextlib.suppress(AutosegError):  # the dataset has gone, as the plan's section says
                sections += _attention(attending, self._case(_typical(self._fingerprint)))
        return sections

    @cached_property
    def _cases(self) -> dict[str, Case]:
        return {case.name: case for case in open_dataset(Path(self._plan.dataset)).cases} if self._plan.dataset else {}

    def _case(self, name: str) -> Case:
        if name not in self._cases:
            raise AutosegError(f"The case {name} is not in the plan's dataset.")
        return self._cases[name]

    def _decisions(self) -> Section:
        section = Section("The plan", describe_selection(self._selection, self._plan.labels) if self._selection else "")
        section.tables = [Table(["decision", "choice", "reason"], decisions_of(self._plan))]
        try:
            section.figures = [_patch_figure(self._plan, self._case(_typical(self._fingerprint)))]
        except AutosegError as error:
            section.text += f" The patch cannot be drawn: {error}"
        return section

    def _validation(self) -> list[Section]:
        names = [*(self._selection.members if self._selection else ()), self._plan.default]
        validated: dict[str, list[Run]] = {name: [] for name in names}
        for run in self._space.runs():
            if run.finished and run.scores_file.exists():
                validated.setdefault(run.configuration, []).append(run)
        families = [best_family(self._space, runs) for runs in validated.values() if runs]
        patients, sections = {case.name: case.patient for case in self._fingerprint.cases}, []
        for runs in reversed(families):  # the chosen one last, above its cases
            title = f"Validation of {runs[0].configuration}, fold {', '.join(run.fold for run in runs)}"
            sections.append(scores_section(title, validation_of(runs), patients))
        return sections + self._worst_cases(families[0]) if families else []

    def _worst_cases(self, runs: Sequence[Run]) -> list[Section]:
        model, masks = runs[0].model(), {name_of(mask): mask for run in runs for mask in list_images(run.masks)}

        def view_of(name: str) -> View:
            scan, reference = load_case(self._case(name), model)
            if name not in masks:
                raise AutosegError(f"The validation mask of {name} has gone.")
            pair = reference.beside(read_reference([masks[name]], scan, None).mask)
            truth, prediction = model.labels.without_ignored(*pair)
            return View.of(scan, prediction, truth)

        return case_sections(validation_of(runs), view_of)


def _typical(fingerprint: Fingerprint) -> str:
    """Returns the name of the case of median size, among those with the most labels."""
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
