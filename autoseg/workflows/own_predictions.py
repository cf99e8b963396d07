"""Telling autoseg's own unedited masks from the user's labels.

A file is known by the mark in its header, or by its receipt. Once an editor has saved it again, only its voxels tell,
which the dataset's workspaces remember.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.scans import load_scan, name_of
from autoseg.io.dicom.tree import read_tree
from autoseg.io.formats import SEGMENTS_SUFFIX, format_of, list_images, path_of, read_mask
from autoseg.io.marks import mark_for, mark_in, mask_digest
from autoseg.planners.case_statistics import CaseStatistics
from autoseg.plans.fingerprint import CaseFacts, CaseRecord
from autoseg.storage.drafts import Drafts
from autoseg.storage.outputs import Output
from autoseg.storage.predicted import remembered
from autoseg.storage.workspace import Workspace, workspaces_of


def is_own_prediction(path: Path, digest: str | None = None) -> bool:
    """Whether the file itself, or its receipt, shows it to be as autoseg wrote it.

    `digest` is that of its labels on the scan's grid. A draft needs it, since Slicer may crop or renumber one.
    """
    if format_of(path) == "dicom":
        return any(file.is_prediction for file in read_tree(path).labels)
    if mark := mark_in(path):
        with suppress(AutosegError):
            is_draft = path.name.lower().endswith(SEGMENTS_SUFFIX)
            return mark == mark_for(digest if digest and is_draft else mask_digest(read_mask(path).data[0]))
    return Output(path, "").measures() is not None


def own_predictions(dataset: Dataset, statistics: Sequence[CaseStatistics], space: Workspace | None) -> list[str]:
    """Returns the problem that some labels are autoseg's unedited masks, unless dataset.json allows them."""
    if dataset.description.predictions_as_labels:
        return []
    spaces = workspaces_of(dataset.root, space)
    known = {digest for workspace in spaces for digest in _users_labels(workspace)}
    new = {
        stats.case.name: stats.record for stats in statistics if stats.label_stats and stats.record.labels not in known
    }
    names = {name for workspace in spaces for name in _predicted_by(workspace, new)}
    cases = [stats.case for stats in statistics if stats.case.name in new]
    names |= {name for workspace in spaces for name in _untouched_drafts(workspace, cases, dataset.channels)}
    ours = [
        str(stats.case.label)
        for stats in statistics
        if stats.case.name in names
        or any(is_own_prediction(path_of(file), stats.record.labels) for file in stats.case.labels)
    ]
    if not ours:
        return []
    return [
        f"These labels are autoseg's own unedited predictions: {first_few(ours)}. Correct or replace them, or, "
        'to train on them as they are, write "predictions_as_labels": true in dataset.json.'
    ]


def _users_labels(space: Workspace) -> Iterator[str | None]:
    """Yields the digests of the labels that a workspace has planned with, and of the drafts accepted unchanged."""
    yield from (case.record.labels for case in space.fingerprint().cases if case.record)
    yield from (digest for digest, is_accepted in remembered(space).items() if is_accepted)


def _predicted_by(space: Workspace, records: dict[str, CaseRecord]) -> Iterator[str]:
    """Yields the cases whose labels are new to a workspace, and equal a mask that it has made."""
    planned = {case.name: case for case in space.fingerprint().cases}
    new = {name: record.labels for name, record in records.items() if _has_changed(planned.get(name), record)}
    made = {*remembered(space), *_scored_masks(space, new)} if new else set()
    return (name for name, digest in new.items() if digest in made)


def _untouched_drafts(space: Workspace, cases: Sequence[Case], channels: Sequence[str] | None) -> Iterator[str]:
    """Yields the cases whose labels are a draft of the workspace that has only lost some of its segments."""
    if cases := [case for case in cases if case.label.name.lower().endswith(SEGMENTS_SUFFIX)]:
        drafts = Drafts(space)
        for case in cases:
            if case.name in drafts.records and drafts.is_untouched(
                case.label, case.name, load_scan(case.scan, channels)
            ):
                yield case.name


def _has_changed(planned: CaseFacts | None, record: CaseRecord) -> bool:
    """The first release kept no record, so its cases are taken to be as they were."""
    return not planned or bool(planned.record and planned.record.files != record.files)


def _scored_masks(space: Workspace, names: Collection[str]) -> Iterator[str]:
    """Yields the digests of those cases' validation and test masks, also of folds that were set aside."""
    folders = [space.masks, space.test_masks, *space.root.glob("models/*/*/validation")]
    for folder in filter(Path.is_dir, [*folders, *space.root.glob("set-aside/**/validation")]):
        for path in list_images(folder, dicom=False):
            if name_of(path) in names:
                with suppress(AutosegError):
                    digest = mask_digest(read_mask(path).data[0])
                    if mark_in(path) == mark_for(digest):  # unless the user has corrected it where it lies
                        yield digest
