"""One fold of a classifier from start to finish, and the scores over all that are validated."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from autoseg.cells.backbones import build, imagenet_weights, read_weights, start_from
from autoseg.cells.dataset import Cells
from autoseg.cells.model import BackboneName, Classifier
from autoseg.cells.scores import score_classes, scores_section
from autoseg.cells.training import BATCH, ClassifierTrainer, probabilities_of
from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, encode_json, file_digest, read_json, write_json
from autoseg.core.progress import say, warn
from autoseg.core.units import format_duration
from autoseg.datasets.splits import Split
from autoseg.plans.model import Outcome
from autoseg.plans.plan import Length
from autoseg.reports.html import render
from autoseg.reports.tables import new_table, show
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import save_tensors
from autoseg.storage.outputs import save_result
from autoseg.storage.workspace import Workspace

_LEAST_STEPS, _EXIT_SECONDS = 5, 1.5


@dataclass(frozen=True)
class Start:
    key: str
    weights: dict[str, Tensor]
    source: object

    @staticmethod
    def of(name: BackboneName, weights: Path | Literal["random"] | None) -> "Start":
        if weights is None:
            return Start("imagenet", imagenet_weights(name), "The download")
        if weights == "random":
            return Start("random", {}, "")
        return Start(weights=read_weights(weights), key=file_digest(weights), source=weights)


@dataclass(frozen=True)
class Job:
    space: Workspace
    cells: Cells
    splits: dict[str, Split]
    backbone: BackboneName
    start: Start
    crop: int | None
    length: Length
    seed: int
    runtime: Runtime

    def sides(self, fold: str) -> list[np.ndarray]:
        """Returns the numbers of the images to train on, and of those to validate."""
        split = self.splits[fold]
        return [np.flatnonzero(np.isin(self.cells.names, side)) for side in (split.train, split.val)]

    def model(self, fold: str) -> Classifier:
        cells = self.cells
        return Classifier(
            backbone=self.backbone,
            classes=cells.classes,
            size=cells.inputs.shape[1],
            crop=self.crop,
            start=self.start.key,
            length=self.length,
            seed=self.seed,
            cells=digest(cells.contents, cells.labels.tolist(), cells.slides),
            validated=digest(self.splits[fold].val),
        )


def train_fold(job: Job, fold: str, started: float) -> None:
    run, model, cells, (train, val) = job.space.run(job.backbone, fold), job.model(fold), job.cells, job.sides(fold)
    with job.space.lock(run.lock_name):
        same = run.model_file.exists() and read_json(run.model_file, Classifier) == model
        if same and run.finished:
            say(f"Fold {fold} of {job.backbone} is already trained with these settings.")
            run.outcome_file.touch()  # it is again the one that was asked for last
            return
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(model.seed)
            network = build(model.backbone, len(model.classes))
        if model.start != "random":
            start_from(network, model.backbone, job.start.weights, job.start.source)
        job.runtime.place(network)
        origin, deadline = started - (run.train_state().seconds if same else 0), float("inf")
        if budget := model.length.seconds:
            for _ in range(2):  # the first warms up
                before = time.monotonic()
                probabilities_of(network, cells.inputs[:4], job.runtime)
            per_image = (time.monotonic() - before) / len(cells.inputs[:4])
            deadline = origin + budget - per_image * len(val) - _EXIT_SECONDS
            short = time.monotonic() + _LEAST_STEPS * BATCH * per_image - deadline
            if short > 0 and not (same and run.checkpoint_file.exists()):
                raise AutosegError(
                    f"--time {model.length} cannot be met on this device: starting, a few steps and validation take "
                    f"longer. The least that would do is about --time {format_duration(budget + 1.2 * short + 2)}."
                )
        if run.folder.exists() and not same:
            job.space.set_aside(run.folder, "differs in its settings or images")
        write_json(run.model_file, model)
        for name in (name for number, name in enumerate(model.classes) if number not in cells.labels[train]):
            warn(f"Fold {fold} has no '{name}' to train on: all its slides are among those to validate.")
        sizes = f"training on {len(train)} images and validating {len(val)}"
        say(f"Fold {fold} of {job.backbone}: {model.length}, {sizes}.")
        trainer = ClassifierTrainer(network, model, run, job.runtime)
        state = trainer.fit(cells.inputs[train], cells.labels[train], origin=origin, deadline=deadline)
        save_tensors(run.weights_file, network.state_dict(), {"format_version": "1"})
        if len(val):
            probabilities = probabilities_of(network, cells.inputs[val], job.runtime)
            write_json(run.scores_file, _with_images(cells, val, probabilities))
        seconds = round(time.monotonic() - origin, 1)
        write_json(run.outcome_file, Outcome(steps=state.steps, seconds=seconds, loading_share=0, dice=None))
        run.clear()
        say(f"Fold {fold} took {state.steps:,} steps and {format_duration(seconds)}. It is in {run.folder}.")


def _with_images(cells: Cells, numbers: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    images = {
        cells.names[number]: {"class": cells.classes[cells.labels[number]], "probabilities": row}
        for number, row in zip(numbers.tolist(), probabilities.tolist(), strict=True)
    }
    return {"format_version": 1, **score_classes(cells.labels[numbers], probabilities, cells.classes), "images": images}


def report_on(job: Job) -> dict[str, Any] | None:
    """Scores each image by the finished fold of these settings that left it out, and writes the report."""
    runs = [job.space.run(job.backbone, fold) for fold in job.splits]
    runs = [run for run in runs if run.finished and run.scores_file.exists()]
    if not (runs := [run for run in runs if read_json(run.model_file, Classifier) == job.model(run.fold)]):
        return None
    cells, images = job.cells, {k: v for run in runs for k, v in read_json(run.scores_file, dict)["images"].items()}
    numbers = np.flatnonzero(np.isin(cells.names, list(images)))
    probabilities = np.array([images[cells.names[number]]["probabilities"] for number in numbers])
    scores = _with_images(cells, numbers, probabilities)
    correct = probabilities.argmax(axis=1) == cells.labels[numbers]
    right = dict(zip(scores["images"], correct.astype(float), strict=True))
    slides = {name: number for number, slide in enumerate(cells.slides) for name in slide}
    section = scores_section(f"{job.backbone}, fold {', '.join(run.fold for run in runs)}", scores, right, slides)
    for source in section.tables:
        table = new_table(*source.headings)
        for row in source.rows:
            table.add_row(*map(str, row))
        show(table)
    show(section.text)
    save_result(job.space.root / "scores.json", encode_json(scores))
    say(f"Wrote {save_result(job.space.root / 'report.html', render('Cells', [section]))}.")
    return scores
