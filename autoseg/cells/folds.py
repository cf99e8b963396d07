"""One fold of a classifier from start to finish, and the scores over all that are validated."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from autoseg.cells.dataset import Cells
from autoseg.cells.model import Classifier
from autoseg.cells.scores import score_classes, scores_section
from autoseg.core.files import digest, encode_json, read_json, write_json
from autoseg.core.progress import say, warn
from autoseg.core.units import counted, format_duration
from autoseg.datasets.splits import Split
from autoseg.plans.model import Outcome
from autoseg.reports.html import render
from autoseg.reports.tables import new_table, show
from autoseg.storage.outputs import save_result
from autoseg.storage.workspace import Run, Workspace

# Takes the numbers of the images to train on and to validate, and saves the weights. It returns the steps taken, and a
# row of probabilities for each validated image.
Learn = Callable[[np.ndarray, np.ndarray], tuple[int, np.ndarray]]


class Method(Protocol):
    def prepare(self, run: Run, validated: int, origin: float, *, resumes: bool) -> Learn:
        """Does all that may refuse the fold, before an earlier one in its folder is set aside."""


@dataclass(frozen=True)
class Job:
    space: Workspace
    cells: Cells
    splits: dict[str, Split]
    settings: Classifier  # all but `validated` is the same in every fold
    method: Method

    def run(self, fold: str) -> Run:
        return self.space.run(self.settings.backbone, fold)

    def sides(self, fold: str) -> list[np.ndarray]:
        """Returns the numbers of the images to train on, and of those to validate."""
        split = self.splits[fold]
        return [np.flatnonzero(np.isin(self.cells.names, side)) for side in (split.train, split.val)]

    def model(self, fold: str) -> Classifier:
        return self.settings.replace(validated=digest(self.splits[fold].val))


def train_fold(job: Job, fold: str, started: float) -> None:
    run, model, cells, (train, val) = job.run(fold), job.model(fold), job.cells, job.sides(fold)
    with job.space.lock(run.lock_name):
        same = run.model_file.exists() and read_json(run.model_file, Classifier) == model
        if same and run.finished:
            say(f"Fold {fold} of {model.backbone} is already trained with these settings.")
            run.outcome_file.touch()  # it is again the one that was asked for last
            return
        origin = started - (run.train_state().seconds if same else 0)
        learn = job.method.prepare(run, len(val), origin, resumes=same and run.checkpoint_file.exists())
        if run.folder.exists() and not same:
            job.space.set_aside(run.folder, "differs in its settings or images")
        write_json(run.model_file, model)
        for name in (name for number, name in enumerate(model.classes) if number not in cells.labels[train]):
            warn(f"Fold {fold} has no '{name}' to train on: all its slides are among those to validate.")
        sizes = f"training on {len(train)} images and validating {len(val)}"
        say(f"Fold {fold} of {model.backbone}: {model.length or 'frozen'}, {sizes}.")
        steps, probabilities = learn(train, val)
        if len(val):
            write_json(run.scores_file, _with_images(cells, val, probabilities))
        seconds = round(time.monotonic() - origin, 1)
        write_json(run.outcome_file, Outcome(steps=steps, seconds=seconds, loading_share=0, dice=None))
        run.clear()
        effort = f"{counted(steps, 'step')} and " if steps else ""
        say(f"Fold {fold} took {effort}{format_duration(seconds)}. It is in {run.folder}.")


def _with_images(cells: Cells, numbers: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    images = {
        cells.names[number]: {"class": cells.classes[cells.labels[number]], "probabilities": row}
        for number, row in zip(numbers.tolist(), probabilities.tolist(), strict=True)
    }
    return {"format_version": 1, **score_classes(cells.labels[numbers], probabilities, cells.classes), "images": images}


def report_on(job: Job) -> dict[str, Any] | None:
    """Scores each image by the finished fold of these settings that left it out, and writes the report."""
    runs = [job.run(fold) for fold in job.splits]
    runs = [run for run in runs if run.finished and run.scores_file.exists()]
    if not (runs := [run for run in runs if read_json(run.model_file, Classifier) == job.model(run.fold)]):
        return None
    cells, images = job.cells, {k: v for run in runs for k, v in read_json(run.scores_file, dict)["images"].items()}
    numbers = np.flatnonzero(np.isin(cells.names, list(images)))
    probabilities = np.array([images[cells.names[number]]["probabilities"] for number in numbers])
    scores = _with_images(cells, numbers, probabilities)
    correct = probabilities.argmax(axis=1) == cells.labels[numbers]
    right = dict(zip(scores["images"], correct.astype(float), strict=True))
    slides = dict(zip(cells.names, cells.slide_numbers.tolist(), strict=True))
    title = f"{job.settings.backbone}, fold {', '.join(run.fold for run in runs)}"
    section = scores_section(title, scores, right, slides)
    for source in section.tables:
        table = new_table(*source.headings)
        for row in source.rows:
            table.add_row(*map(str, row))
        show(table)
    show(section.text)
    save_result(job.space.root / "scores.json", encode_json(scores))
    say(f"Wrote {save_result(job.space.root / 'report.html', render('Cells', [section]))}.")
    return scores
