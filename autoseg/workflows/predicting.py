"""Predicting a cohort into a folder, and telling how it went."""

import contextlib
from collections import Counter
from pathlib import Path

from autoseg.core.errors import several
from autoseg.core.progress import say, warn
from autoseg.core.units import counted
from autoseg.datasets.inputs import Inputs
from autoseg.datasets.scans import Scan
from autoseg.inference.cohort import Cohort
from autoseg.io.dicom.series import Series
from autoseg.reports.volumes import warn_of_masks, write_volumes
from autoseg.storage.outputs import reserved


def predict_cohort(cohort: Cohort, inputs: Inputs, due: dict[Scan, Path], folder: Path, *, reserve: bool) -> None:
    """Writes the masks that are due and their table, and then raises one error for all scans that have none.

    With `reserve`, no other model may write to the folder meanwhile.
    """
    for line in inputs.skipped:
        warn(f"Skipped {line}.")
    for scan, path in due.items():
        if isinstance(scan.sources[0], Series):
            say(f"The series in {scan.path} gets the mask {path.name}.")

    sharing = Counter(scan.name for scan in inputs.scans)
    with reserved(folder, cohort.pipeline.maker) if due and reserve else contextlib.nullcontext():
        results = cohort.predict({scan: path for scan, path in due.items() if sharing[scan.name] == 1})
    for scan in due.keys() - results.keys():
        results[scan] = f"{scan.path} would share the mask {scan.name} with another scan. Rename one."

    made, kept = (sum(result is value for result in results.values()) for value in (True, False))
    say(f"Wrote {counted(made, 'mask')} to {folder}{f', and kept {kept} that were finished' if kept else ''}.")
    if (made + kept or (folder / "volumes.csv").exists()) and (table := write_volumes(folder)):
        say(f"{table} has their volumes, the least confident first.")
    warn_of_masks(folder, {path.name for path in due.values()}, cohort.pipeline.maker)
    if problems := [str(results[scan]) for scan in due if isinstance(results[scan], str)] + inputs.problems:
        total = len(due) + len(inputs.problems)
        raise several(f"{len(problems)} of {total} scans have no mask:", problems, most=len(problems))
