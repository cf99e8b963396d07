"""Making corrected drafts labels of the dataset. Nothing else in autoseg writes to a dataset."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import atomic, read_limited, unused_path, write_bytes
from autoseg.core.progress import warn
from autoseg.core.volume import Volume
from autoseg.datasets.adding import Addition, addition_of, listing
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.layouts import open_planned
from autoseg.datasets.references import Reference, read_reference
from autoseg.datasets.scans import Scan, load_scan
from autoseg.datasets.splits import checked_splits, join_patients
from autoseg.io.marks import mask_digest
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.labels import Labels, default_name, values_in
from autoseg.plans.plan import Plan
from autoseg.storage.contents import Contents
from autoseg.storage.drafts import Draft, Drafts, digest_as_saved, stray_segments
from autoseg.storage.predicted import remember
from autoseg.storage.workspace import Workspace
from autoseg.workflows.copies import Identities, KnownScans, identity_of, planned_identities, read_identities
from autoseg.workflows.unlabelled import Unlabelled, find_unlabelled, scan_key


@dataclass(frozen=True)
class Accepting:
    space: Workspace
    plan: Plan
    dataset: Dataset
    drafts: Drafts
    _found: dict[str | None, Unlabelled] = field(default_factory=dict)  # by where they come from
    _kept: set[Path] = field(default_factory=set)

    def accept(self, draft: Draft, *, unchanged: bool) -> Path | None:
        """Adds the draft to the dataset and returns its new path. It skips an untouched one, unless `unchanged`."""
        scan, source = self._scan_of(draft)
        volume = load_scan(scan, self.plan.preparation.channel_names)
        corrected = self.drafts.corrected(draft.case, volume)
        if not corrected and not unchanged:
            self.drafts.note_untouched(draft.case)
            return None
        same_patient = self._same_patient(draft, volume, source)
        first, *others = corrected or self.drafts.files[draft.case][:1]
        labels = self._labels(draft, first)
        reference = _read(first, volume, labels)
        if other := next(
            (p for p in others if not np.array_equal(_read(p, volume, labels).mask, reference.mask)), None
        ):
            raise AutosegError(f"{first} and {other.name} are both corrected, and differ. Remove one.")
        if not unchanged:
            self._refuse_slip(draft, first, reference.mask, same_patient)
        # A model of fewer labels than the dataset's has drafted only its own.
        drafted = {*draft.labels.mask_values.tolist(), *values_in(reference.mask)} - set(reference.unknown)
        drawn = _only(labels, drafted, first)
        is_whole = len(drawn.targets) == len(labels.targets)
        addition = addition_of(
            self.dataset, scan, volume, reference.mask, drawn, is_whole=is_whole, is_inside=source is None
        )
        with self._written(addition, same_patient):
            dataset = open_planned(self.plan)
            case = _read_back(dataset, addition.case, volume, reference.mask, labels)
            _check_annotation(case, reference, drawn, volume, first)
            _check_splits(dataset, {draft.case, *same_patient})
        if not is_whole:
            lacking = first_few([name for name in labels.targets if name not in drawn.targets])
            warn(f"{first} has no segment for {lacking}, so that is neither taught nor scored in {draft.case}.")
        if not corrected:
            remember(self.space, reference.mask, accepted=True)
        self.drafts.note_accepted(draft.case, reference.mask)
        return addition.case.label

    def _scan_of(self, draft: Draft) -> tuple[Scan, str | None]:
        """Returns the draft's scan, and what -i named if it does not lie in the dataset."""
        if labelled := next((case for case in self.dataset.cases if case.name == draft.case), None):
            raise AutosegError(
                f"{draft.case} has its labels in {labelled.label}. Remove those, or {self.drafts.files[draft.case][0]}."
            )
        for source in dict.fromkeys((None, draft.source)):
            if source and not Path(source).exists():
                continue
            if draft.case in (found := self._unlabelled(source)).left_out:
                raise AutosegError(
                    f"{draft.case} is for testing, or of a patient who is. Remove its draft, or change the split."
                )
            if scan := next((scan for scan in found.scans if scan.name == draft.case), None):
                if scan_key(Contents(self.space.cache), scan) != draft.scan:
                    raise AutosegError(f"{scan.path} is no longer the scan that the draft of {draft.case} was made of.")
                return scan, source
        raise AutosegError(
            f"The scan of {draft.case} is no longer in {draft.source or self.dataset.root}. Put it back."
        )

    def _unlabelled(self, source: str | None) -> Unlabelled:
        if source not in self._found:
            path = Path(source) if source else None
            self._found[source] = find_unlabelled(self.dataset, self.plan, path, self._fingerprint.groups_file)
        return self._found[source]

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return self.space.fingerprint()

    @cached_property
    def _test_scans(self) -> Identities:
        return read_identities(self._unlabelled(None).tested, self.dataset.channels, self.space.cache)

    def _known(self, draft: Draft) -> KnownScans:
        """Returns the dataset's other scans. Those that were accepted since the plan are known by their drafts."""
        drafted = {name: other.identity for name, other in self.drafts.records.items() if other.identity}
        drafted.pop(draft.case, None)
        return KnownScans(drafted | planned_identities(self._fingerprint), self._test_scans)

    def _same_patient(self, draft: Draft, volume: Volume, source: str | None) -> set[str]:
        """Returns the names of the other scans of the draft's patient, and refuses a copy of a test scan."""
        copies = self._known(draft).copied_by(draft.identity or identity_of(volume))
        if copies.test:
            raise AutosegError(
                f"{draft.case} is a copy of the test scan {copies.test[0]}, so it is not for training. "
                "Remove its draft, or take that scan out of the test set."
            )
        patient_of = self._unlabelled(source).patient_of
        patients = {patient_of.get(name) for name in (draft.case, *copies.training)}
        return {*copies.training, *(name for name in patient_of if patient_of[name] in patients)} - {draft.case}

    def _refuse_slip(self, draft: Draft, path: Path, mask: np.ndarray, same_patient: Collection[str]) -> None:
        """Refuses what is more often saved by mistake than meant: no labels at all, or those of another patient."""
        remedy = f"If it is right as it is, run `autoseg accept{self.space.option} --unchanged {draft.case}`."
        if not mask.any():
            raise AutosegError(f"{path} is empty, and would teach that its scan has none of the labels. {remedy}")
        digests = {mask_digest(mask), digest_as_saved(path, draft.labels)} - {None}
        for name, digest in self._label_digests:
            if digest in digests and name != draft.case and name not in same_patient:
                raise AutosegError(f"{path} has the same labels as {name}. Was it saved under a wrong name? {remedy}")

    @cached_property
    def _label_digests(self) -> list[tuple[str, str | None]]:
        """The names and digests of the dataset's labels, and of the files that the user has saved in drafts/."""
        records, labelled = self.drafts.records, {case.name for case in self.dataset.cases}
        planned = {case.name: case.record.labels for case in self._fingerprint.cases if case.record}
        known = {name: draft.accepted for name, draft in records.items()} | planned
        saved = ((draft, path) for draft in records.values() for path in self.drafts.saved(draft.case))
        return [
            *((name, digest) for name, digest in known.items() if name in labelled),
            *((draft.case, digest_as_saved(path, draft.labels)) for draft, path in saved),
        ]

    def _labels(self, draft: Draft, path: Path) -> Labels:
        """Returns the dataset's labels, unless a value in the draft has come to mean another."""
        labels = self.dataset.labels or self.plan.labels
        for name, values in draft.labels.targets.items():
            if name == default_name(values[0]):
                continue
            if labels.painted.get(name) != draft.labels.painted[name]:
                raise AutosegError(
                    f"The label '{name}' has another name or value than when {path} was drafted. "
                    "Change the file to match, and move it into the dataset yourself."
                )
        return labels

    @contextmanager
    def _written(self, addition: Addition, same_patient: Collection[str]) -> Iterator[None]:
        """Writes the new files and lists them, and undoes that on an error. No file of the user's is replaced."""
        with ExitStack() as undo:
            for path, content in addition.files.items():
                if path.exists():  # as a command that was killed leaves it
                    if path.read_bytes() != (content if isinstance(content, bytes) else content.read_bytes()):
                        raise AutosegError(f"{path} is in the way of {addition.case.name}. Move it away.")
                    continue
                for folder in reversed([folder for folder in path.parents if not folder.exists()]):
                    undo.callback(_remove_if_empty, folder)
                with atomic(path) as partial:
                    partial.write_bytes(content) if isinstance(content, bytes) else shutil.copyfile(content, partial)
                undo.callback(path.unlink)
            others = [scan for scan in self.dataset.scans if scan.name in same_patient]
            if listed := listing(self.dataset, addition.case, others):
                path, before = listed[0].resolve(), read_limited(listed[0])
                if path not in self._kept:
                    write_bytes(unused_path(self.space.root / "set-aside", path.name), before)
                    self._kept.add(path)
                write_bytes(path, listed[1])
                undo.callback(write_bytes, path, before)
            yield
            undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _read_back(dataset: Dataset, added: Case, volume: Volume, mask: np.ndarray, labels: Labels) -> Case:
    """Returns the case as the dataset now has it, and refuses unless that has the very labels that the user drew."""
    case = next((case for case in dataset.cases if case.name == added.name), None)
    if not case or not np.array_equal(read_reference(case.labels, volume, labels).mask, mask):
        raise AutosegError(
            f"{dataset.root} would not take {added.label} for the whole labels of {added.name}. "
            "Add the draft to it yourself, in the form of its other labels."
        )
    return case


def _check_annotation(case: Case, reference: Reference, drawn: Labels, volume: Volume, path: Path) -> None:
    """Refuses a draft that holds more than its case is said to be annotated for, or was drawn for less."""
    unknown = reference.as_stated(case.annotation, volume.grid, path).unknown
    painted = reference.labels.painted if reference.labels and case.annotation.labels else {}
    if lacking := [name for name, value in painted.items() if name not in drawn.targets and value not in unknown]:
        raise AutosegError(
            f"{path} has no segment for {first_few(lacking)}, but {case.name} is said to be annotated for that. "
            "Add the segment, empty if the scan has none, or take it out of the case's annotated labels."
        )


def _check_splits(dataset: Dataset, patient: Collection[str]) -> None:
    """Refuses a manifest that has come to have cases of this patient on both sides of a fold."""
    if dataset.splits:
        patients = join_patients([case.name for case in dataset.cases], dict.fromkeys(patient))
        checked_splits(dataset.splits, patients, dataset.root)


def _read(path: Path, scan: Volume, labels: Labels) -> Reference:
    if strays := stray_segments(path, scan, labels):
        raise AutosegError(
            f"{path} holds {first_few(strays)}, which is no label. Rename or remove it, or add it to dataset.json."
        )
    reference = read_reference([path], scan, labels)
    labels.check_declared(values_in(reference.mask), path)
    return reference


def _only(labels: Labels, values: set[int], path: Path) -> Labels:
    """Returns the labels or regions that paint one of those values."""
    painted = {name: value for name, value in labels.painted.items() if value in values}
    if not painted:
        raise AutosegError(f"{path} has no segment left. Keep an empty one for each label that the scan lacks.")
    order = tuple(painted.values()) if labels.has_regions else None
    return labels.replace(targets={name: labels.targets[name] for name in painted}, regions_class_order=order)
