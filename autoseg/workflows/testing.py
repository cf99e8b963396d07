"""Scoring a dataset's test set, on request. Nothing is ever chosen by it."""

from collections.abc import Sequence
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import write_json
from autoseg.core.progress import Progress, say, warn
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.patients import groups_in, patients_in
from autoseg.datasets.references import load_case
from autoseg.datasets.statements import paired_test_set
from autoseg.evaluation.overlap import Evaluation
from autoseg.evaluation.summary import summarise
from autoseg.inference.cohort import write_scored_mask
from autoseg.inference.segmenting import Pipeline
from autoseg.io.formats import list_images, mask_suffix
from autoseg.runtime.devices import memory_guard
from autoseg.storage.outputs import Output
from autoseg.storage.runs import Chosen
from autoseg.workflows.copies import identity_of
from autoseg.workflows.cross_validation import join_scores, score_case
from autoseg.workflows.project import Project


def score_test_set(project: Project, chosen: Chosen, pipeline: Pipeline) -> tuple[Evaluation, dict[str, str]]:
    """Writes the test cases' masks into test/ and their scores into test.json, and returns these and their patients."""
    space, model, cases = project.space, pipeline.model, _test_cases(project.dataset)
    if not cases:
        raise AutosegError(
            f"{project.plan.dataset} has no test set. Add imagesTs/ with labelsTs/, or a manifest's split `test`."
        )
    if twice := [case.name for case in cases if case.name in project.cases]:
        raise AutosegError(f"These test cases have the names of training cases: {first_few(twice)}. Rename them.")
    groups = groups_in(project.dataset, project.fingerprint.groups_file)
    patients = patients_in(project.dataset, [case.scan for case in cases], groups)
    planned = {case.record.content for case in project.fingerprint.cases if case.record} - {None}
    known, results, masks = {patients[name] for name in project.cases}, {}, {}
    with space.scratch() as scratch:
        with Progress("Predicting the test set") as progress, memory_guard("Use `predict` with another --device."):
            for number, case in enumerate(cases):
                scan, reference = load_case(case, model)
                identity = identity_of(scan)
                if identity.content in planned or pipeline.history.has_seen(identity):
                    known.add(patients[case.name])
                if patients[case.name] in known:
                    continue
                predictions = pipeline.start(scan, progress.part(number, len(cases), case.name))
                mask = pipeline.finish(predictions, scan.grid.spacing, probabilities=False).mask
                suffix = mask_suffix(case.scan.sources[0], model.learnt.mask_values.max())
                path = masks[case.name] = scratch / f"{case.name}{suffix}"
                write_scored_mask(path, mask, scan, case.scan, model.learnt, pipeline.maker)
                results[case.name] = score_case(mask, scan, reference, model.learnt, distances=True)
        if leaked := [case.name for case in cases if patients[case.name] in known]:
            warn(f"Not scored, as their patients are among the training cases too: {first_few(leaked)}.")
        if not (results := {name: scores for name, scores in results.items() if name not in leaked}):
            raise AutosegError("No test case is of a patient that is new to the model. Add some to the test set.")
        _replace_masks(space.test_masks, [masks[name] for name in results])
    evaluation = join_scores(results, model.learnt)
    more = {"model": str(chosen), **summarise(evaluation, patients).to_json(), "unscored": leaked}
    write_json(space.test_file, evaluation.to_json() | more)
    say(f"Wrote {space.test_file}: the Dice on the test set is {evaluation.mean['dice'] or 0:.4f}.")
    return evaluation, patients


def _replace_masks(folder: Path, masks: Sequence[Path]) -> None:
    """Puts the masks into the folder, and sets aside those of earlier tests, so that nobody scores them with these."""
    for mask in masks:
        Output(mask, "").copy_into(folder)
    names = {mask.name for mask in masks}
    for path in list_images(folder):
        if path.name not in names and (earlier := Output(path, "")).state() == "current":
            earlier.set_aside("is of a case that is no longer scored")


def _test_cases(dataset: Dataset) -> list[Case]:
    """Returns the layout's test cases. Those in imagesTs/ are paired only now, so their faults stop no training."""
    if dataset.held_out or not dataset.root.is_dir():
        return dataset.held_out
    test = paired_test_set(dataset)
    if test.problems:
        raise test.refusal(test.problems)
    if test.unlabelled:
        warn(f"Not scored, for lack of labels: {first_few([scan.name for scan in test.unlabelled])}.")
    return test.cases
