"""Whether a trained fold still holds for the dataset as it is now. Every command that uses a fold asks here."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import read_json
from autoseg.core.progress import without_notes
from autoseg.datasets.channels import channel_key
from autoseg.datasets.groups import read_groups
from autoseg.datasets.layouts import Dataset, open_planned
from autoseg.datasets.patients import scan_names
from autoseg.datasets.splits import Split, join_patients
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.labels import Labels, default_name
from autoseg.plans.provenance import FoldCases, History
from autoseg.storage.contents import Contents, data_digest
from autoseg.storage.workspace import Run, Workspace

STALE = "it is stale, since its coarse stage has changed"
_GUESSED = {"ct", "mr", "grey", "r", "g", "b"}  # the keys of channels that nobody has named
NO_RECORD = "If it was trained on any of the validation patients, their scores flatter the model."


class Validity:
    """Judges a workspace's folds. Where the dataset is out of reach, the fingerprint stands for it."""

    def __init__(self, space: Workspace, dataset: Dataset | None = None) -> None:
        self.space, self.plan, self._given = space, space.plan(), dataset
        self._objections: dict[Run, str | None] = {}

    def objection(self, run: Run) -> str | None:
        """Returns why a finished fold and its scores no longer count, or None if they do."""
        if run not in self._objections:
            self._objections[run] = STALE if run.stale else self._judge(run)
        return self._objections[run]

    def valid(self, runs: Iterable[Run]) -> list[Run]:
        return [run for run in runs if run.finished and not self.objection(run)]

    @cached_property
    def relabelled(self) -> bool:
        """Whether the dataset declares other labels than it did when it was planned."""
        declared = self.dataset and self.dataset.labels
        return bool(declared and not same_labels(declared, self.fingerprint.labels))

    @property
    def needs_plan(self) -> bool:
        """Whether `train` would refuse the dataset until it is planned again."""
        redeclared = self.relabelled or redeclared_channels(self.fingerprint, self.dataset)
        return bool(redeclared) or self._regrouped != self.space.fingerprint()

    def other_channels(self, run: Run) -> str | None:
        """Returns how a fold's channels differ from the dataset's, if they do. It would misread the dataset's scans."""
        trained = run.model().preparation.channel_names
        now = redeclared_channels(self.fingerprint, self.dataset) or self.plan.preparation.channel_names
        if same_channels(trained, now):
            return None
        return f"it takes the channels {', '.join(trained)}, and the dataset's are now {', '.join(now)}"

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The planned cases, with their patients as they are known now."""
        return self._regrouped or self.space.fingerprint()

    @cached_property
    def _regrouped(self) -> Fingerprint | None:
        with contextlib.suppress(AutosegError):
            return with_current_patients(self.space.fingerprint(), self.dataset)
        return None

    @cached_property
    def splits(self) -> list[Split]:
        return read_json(self.space.splits_file, list[Split])

    def split(self, fold: str) -> Split | None:
        if fold == "all":
            return Split(train=tuple(case.name for case in self.fingerprint.cases), val=())
        return self.splits[int(fold)] if int(fold) < len(self.splits) else None

    def cases_of(self, run: Run) -> FoldCases | None:
        """Returns a fold's record. The first release kept none, only a digest that today's split may still match."""
        if run.cases_file.exists():
            return read_json(run.cases_file, FoldCases)
        split, files = self.split(run.fold), self._files
        if not split or not {*split.train, *split.val} <= files.keys() or run.model().data != data_digest(split, files):
            return None
        return FoldCases(train={name: files[name] for name in split.train}, scored={n: files[n] for n in split.val})

    def has_new_cases(self, run: Run) -> bool:
        """Returns whether the dataset has cases that are not planned, or that a fold would train on and has not."""
        if self.dataset and {case.name for case in self.dataset.cases} - self.fingerprint.patient_of.keys():
            return True
        split, cases = self.split(run.fold), self.cases_of(run)
        return bool(split and cases and set(split.train) - cases.train.keys())

    def _judge(self, run: Run) -> str | None:
        if channels := self.other_channels(run):
            return channels
        labels = self.dataset.labels if self.dataset and self.relabelled else self.plan.labels
        if labels and not _means_the_same(run.model().labels, labels):
            return "the labels have changed their names, values or regions since it was trained"
        if not (split := self.split(run.fold)):
            return "the plan no longer has that fold"
        if not (cases := self.cases_of(run)):
            unknowable = not self._files and set(run.validated()) == set(split.val)
            return None if unknowable else "the fold's cases have changed since it was trained"
        if self._files:
            used = cases.train | cases.scored
            if changed := [name for name, files in used.items() if self._files.get(name) != files]:
                return f"its cases have changed since it was trained ({first_few(changed, 3)})"
        if cases.scored and not self._regrouped:
            return f"its patients are not known, since {self.fingerprint.groups_file} has a fault"
        if leaked := sorted(known_to(run.history(), self.fingerprint, cases.train) & cases.scored.keys()):
            return f"it was validated on patients that it has trained on ({first_few(leaked, 3)})"
        if not (cases.train.keys() <= set(split.train) and cases.scored.keys() <= set(split.val)):
            return "the folds have been drawn anew since it was trained"
        return None

    @cached_property
    def dataset(self) -> Dataset | None:
        """The dataset as it is now, unless it is out of reach."""
        with contextlib.suppress(AutosegError, OSError):
            return self._given or (open_planned(self.plan) if self.plan.dataset else None)
        return None

    @cached_property
    def _files(self) -> dict[str, str]:
        """The digests of the planned cases' files, by name. It is empty if nothing tells them."""
        planned = {case.name: case for case in self.fingerprint.cases}
        with contextlib.suppress(AutosegError):
            if self.dataset:
                return Contents(self.space.cache).of(case for case in self.dataset.cases if case.name in planned)
        return {name: case.record.files for name, case in planned.items() if case.record}


def with_current_patients(planned: Fingerprint, dataset: Dataset | None) -> Fingerprint:
    """Joins the patients that the CSV of --groups, or the dataset's layout, has joined since they were planned."""
    cases, known = dataset.cases if dataset else [], planned.patient_of
    names, groups = sorted({*known, *(case.name for case in cases)}), {}
    if planned.groups_file and Path(planned.groups_file).is_file():
        with without_notes():  # `plan` has named the cases that it leaves out
            groups = read_groups(Path(planned.groups_file), names, scan_names(dataset) if dataset else None)
    patients = join_patients(names, known, groups, {case.name: case.patient for case in cases if case.patient})
    first = {
        name: min(known[n] for n in patient if n in known) for patient in patients for name in patient if name in known
    }
    return planned.replace(cases=tuple(case.replace(patient=first[case.name]) for case in planned.cases))


def known_to(history: History, fingerprint: Fingerprint, trained: Iterable[str] = ()) -> set[str]:
    """Returns the cases of every patient who has a scan in `history`, or a case among those named in `trained`."""
    names = set(trained)
    patients = {
        case.patient
        for case in fingerprint.cases
        if case.name in names or (case.record and history.has_seen(case.record.identity))
    }
    return {case.name for case in fingerprint.cases if case.patient in patients}


def redeclared_channels(planned: Fingerprint, dataset: Dataset | None) -> Sequence[str]:
    """Returns the channels of dataset.json if it has come to declare others than the planned ones."""
    declared = dataset.description.channels if dataset else ()
    keys, known = [*map(channel_key, declared)], [[channel.name for channel in planned.channels]]
    if any("--modality" in channel.source for channel in planned.channels):
        known.append(list(declared if planned.declared_channels is None else planned.declared_channels))
    return () if any(keys == [*map(channel_key, names)] for names in known) else declared


def same_channels(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether both are the same channels in the same order. To name one whose name was a guess changes nothing."""
    pairs = zip(map(channel_key, first), map(channel_key, second), strict=False)
    renamed = [(old, new) for old, new in pairs if old != new]
    moved = {old for old, _ in renamed} & {new for _, new in renamed}
    return len(first) == len(second) and not moved and all(_GUESSED.intersection(pair) for pair in renamed)


def same_labels(first: Labels, second: Labels) -> bool:
    """The order of regions counts, as it decides what is painted. A picture's other value for its label does not."""
    return _meaning(first) == _meaning(second)


def _meaning(labels: Labels) -> tuple[object, ...]:
    targets = list(labels.targets.items())
    return targets if labels.has_regions else sorted(targets), labels.regions_class_order, labels.ignore


def _means_the_same(old: Labels, new: Labels) -> bool:
    """To name a label that had no name changes nothing."""
    targets = {
        new.name_of(values[0]) if name == default_name(values[0]) else name: values
        for name, values in old.targets.items()
    }
    return same_labels(old.model_copy(update={"targets": targets}), new)
