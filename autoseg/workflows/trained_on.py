"""Which masks are of a model's own training patients. `predict` notes it in their receipts."""

from contextlib import suppress
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.progress import warn, without_notes
from autoseg.core.volume import Volume
from autoseg.datasets.layouts import open_planned
from autoseg.datasets.patients import groups_in, held_out_scans, patients_in
from autoseg.datasets.scans import Scan
from autoseg.evaluation.pairs import Pairing
from autoseg.images.landmarks import landmarks_of
from autoseg.plans.provenance import History
from autoseg.storage.outputs import Output
from autoseg.storage.validity import known_to
from autoseg.storage.workspace import Workspace
from autoseg.workflows.copies import identity_of

# Most scans are new, which one slice in so many shows: those of a training scan would hold about 16 of its landmarks.
_MOST_STEP, _LEAST_VOXELS = 8, 2**23


class TrainingPatients:
    """A model knows its training scans by their voxels. Its workspace also knows their patients' other scans."""

    def __init__(self, history: History, space: Workspace | None) -> None:
        self._history, self._files = history, set[Path]()
        if space and history.trainings:
            with suppress(AutosegError, OSError), without_notes():  # prediction does not need the dataset
                self._files = _files_of_patients(history, space)

    def include(self, scan: Scan, volume: Volume) -> bool:
        if not self._history.trainings:
            return False
        if scan.files[0].resolve() in self._files:
            return True
        step = min(_MOST_STEP, volume.data[0].size // _LEAST_VOXELS)
        if step > 1 and self._history.rules_out(landmarks_of(volume.data[0][::step])):
            return False
        return self._history.has_seen(identity_of(volume))


def _files_of_patients(history: History, space: Workspace) -> set[Path]:
    dataset, fingerprint = open_planned(space.plan()), space.fingerprint()
    names = {scan.name for scan in dataset.scans}
    tested = [scan for scan in held_out_scans(dataset) if scan.name not in names]
    patient_of = patients_in(dataset, tested, groups_in(dataset, fingerprint.groups_file))
    trained = {patient_of.get(name) for name in known_to(history, fingerprint)}
    scans = (scan for scan in (*dataset.scans, *tested) if patient_of[scan.name] in trained)
    return {file.resolve() for scan in scans for file in scan.files}


def trained_on(found: Pairing) -> list[str]:
    """Returns the names of the pairs whose receipts say that their model was trained on the patient."""
    masks = {name: pair.prediction for name, pair in found.pairs.items() if isinstance(pair.prediction, Path)}
    seen = {name for name, mask in masks.items() if (source := Output(mask, "").made_from()) and source.trained_on}
    patients = {case.patient for name, case in found.cases.items() if name in seen and case.patient}
    return sorted(seen | {name for name, case in found.cases.items() if case.patient in patients} & found.pairs.keys())


def leave_out_trained_on(found: Pairing, masks: Path) -> None:
    if names := trained_on(found):
        found.pairs = {name: pair for name, pair in found.pairs.items() if name not in names}
        note = f"Not scored, as their model was trained on their patients: {first_few(names)}."
        if not found.pairs:
            raise AutosegError(f"{note} Predict other scans into {masks}.")
        warn(note)
