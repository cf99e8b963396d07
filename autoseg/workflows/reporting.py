"""The sections of a workspace's page."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.units import format_shape
from autoseg.datasets.layouts import Case, open_planned
from autoseg.datasets.references import load_case, read_reference
from autoseg.datasets.scans import load_scan
from autoseg.evaluation.overlap import Evaluation
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.model import TrainingSpec
from autoseg.plans.plan import Plan
from autoseg.reports.curves import curve_sections
from autoseg.reports.dataset import dataset_sections
from autoseg.reports.html import Figure, Section, Table
from autoseg.reports.methods import methods_section
from autoseg.reports.overlay import View, draw_heat, draw_overlay
from autoseg.reports.page import case_sections, scores_section
from autoseg.reports.tables import decisions_of, describe_selection
from autoseg.storage.runs import Chosen, best_family, choose_model, current_selection
from autoseg.storage.scores import mask_files, validation_of, with_headline
from autoseg.storage.validity import NO_RECORD, Validity
from autoseg.storage.workspace import Run, Workspace
from autoseg.workflows.cross_validation import cross_validate
from autoseg.workflows.models import ModelRequest
from autoseg.workflows.project import open_project
from autoseg.workflows.testing import score_test_set


class WorkspacePage:
    def __init__(self, space: Workspace) -> None:
        self._space, self._plan, self._fingerprint = space, space.plan(), space.fingerprint()
        self._validity = Validity(space)
        self._selection, self._chosen, self._scores = current_selection(self._validity), None, None
        with contextlib.suppress(AutosegError):  # nothing is trained, or `select` has yet to choose
            self._chosen = choose_model(self._validity, self._selection)
        if self._chosen:
            self._scores = cross_validate(self._validity, self._chosen, complete=True)
            self._selection = self._selection and with_headline(self._selection, self._chosen, self._scores)

    def sections(self, *, test: bool) -> list[Section]:
        """Returns all sections. With `test`, it first predicts and scores the dataset's test set."""
        runs, tested = self._space.runs(), self._score_test_set() if test else None
        sections = [*dataset_sections(self._fingerprint), self._decisions(), *curve_sections(runs), *self._validation()]
        if attending := [r for r in runs if r.finished and r.model().configuration.network.name == "attention-unet"]:
            with contextlib.suppress(AutosegError):  # the dataset has gone, as the plan's section says
                sections += _attention(attending, self._case(_typical(self._fingerprint)))
        if tested:
            sections.append(scores_section(f"The test set, by {self._chosen}", *tested))
        if self._chosen:
            test_scores = tested[0] if tested else None
            sections.append(methods_section(self._validity, self._chosen, self._selection, self._scores, test_scores))
        return sections

    def _score_test_set(self) -> tuple[Evaluation, dict[str, str]]:
        pipeline = ModelRequest(workspace=self._space.root).load()
        chosen = self._chosen or choose_model(self._validity, self._selection)
        return score_test_set(open_project(self._space), chosen, pipeline)

    @cached_property
    def _cases(self) -> dict[str, Case]:
        return {case.name: case for case in open_planned(self._plan).cases} if self._plan.dataset else {}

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
        """Returns each configuration's scores as trained, and last those and the cases of what `predict` uses."""
        validity, chosen, patients = self._validity, self._chosen, self._fingerprint.patient_of
        validated, notes = dict[str, list[Run]](), []
        for run in (run for run in self._space.runs() if run.finished and run.validated()):
            if objection := validity.objection(run):
                notes.append(f"Fold {run.fold} of {run.configuration} has no scores: {objection}.")
            else:
                validated.setdefault(run.configuration, []).append(run)
        if any(run.has_unknown_start for runs in validated.values() for run in runs):
            notes.append(f"Training started from a model that has no record of its cases. {NO_RECORD}")
        sections = [Section("Notes on the scores", " ".join(notes))] if notes else []
        families = [Chosen([best_family(self._space, runs)]) for runs in validated.values()]
        for family in (family for family in families if family != chosen):
            sections.append(scores_section(f"Validation of {family}", validation_of(family.members[0]), patients))
        if chosen and self._scores:
            sections.append(scores_section(f"Validation of {chosen}, as `predict` runs it", self._scores, patients))
            sections += self._worst_cases(chosen.members[0][0].model(), self._scores, mask_files(validity, chosen))
        return sections

    def _worst_cases(self, model: TrainingSpec, scores: Evaluation, masks: Mapping[str, Path]) -> list[Section]:
        def view_of(name: str) -> View:
            scan, reference = load_case(self._case(name), model)
            if name not in masks:
                raise AutosegError(f"The validation mask of {name} has gone.")
            pair = reference.beside(read_reference([masks[name]], scan, None).mask)
            truth, prediction = model.labels.without_ignored(*pair)
            return View.of(scan, prediction, truth)

        return case_sections(scores, view_of)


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
