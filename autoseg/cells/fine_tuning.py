"""Training and running the paper's classifier: a whole network, fine-tuned for each fold."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from autoseg.cells.backbones import PretrainedWeights, build
from autoseg.cells.dataset import Cells
from autoseg.cells.folds import Learn
from autoseg.cells.images import read_image
from autoseg.cells.model import Classifier
from autoseg.cells.training import BATCH, ClassifierTrainer, first_network, probabilities_of
from autoseg.cells.windows import fine_tuning_input
from autoseg.core.errors import AutosegError
from autoseg.core.parallel import map_cases, sort_out
from autoseg.core.progress import Progress
from autoseg.core.units import format_duration
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import load_weights, save_tensors
from autoseg.storage.workspace import Run
from autoseg.trainers.loop import Clock

_LEAST_STEPS, _EXIT_SECONDS = 5, 1.5
_AT_ONCE = 64


@dataclass
class FineTuning:
    cells: Cells
    model: Classifier
    pretrained: PretrainedWeights
    runtime: Runtime

    @cached_property
    def _inputs(self) -> np.ndarray:
        paths = self.cells.paths
        return np.stack(map_cases("Cutting the images", lambda p: fine_tuning_input(read_image(p), self.model), paths))

    def prepare(self, run: Run, validated: int, origin: float, *, resumes: bool) -> Learn:
        assert self.model.length
        model, runtime, clock = self.model, self.runtime, Clock(origin)
        runtime.place(network := first_network(model, self.pretrained))
        inputs = self._inputs
        if budget := self.model.length.seconds:
            for _ in range(2):  # the first warms up
                before = time.monotonic()
                probabilities_of(network, inputs[:4], runtime)
            per_image = (time.monotonic() - before) / len(inputs[:4])
            clock.deadline = origin + budget - per_image * validated - _EXIT_SECONDS
            short = time.monotonic() + _LEAST_STEPS * BATCH * per_image - clock.deadline
            if short > 0 and not resumes:
                raise AutosegError(
                    f"--time {model.length} cannot be met on this device: starting, a few steps and validation take "
                    f"longer. The least that would do is about --time {format_duration(budget + 1.2 * short + 2)}."
                )

        def learn(train: np.ndarray, val: np.ndarray) -> tuple[int, np.ndarray]:
            trainer = ClassifierTrainer(network, model, self.pretrained, run, runtime)
            state = trainer.fit(inputs[train], self.cells.labels[train], clock)
            save_tensors(run.weights_file, network.state_dict(), {"format_version": "1"})
            return state.steps, probabilities_of(network, inputs[val], runtime) if len(val) else np.empty(0)

        return learn


def classify(
    model: Classifier, runs: Sequence[Run], paths: Sequence[Path], runtime: Runtime
) -> tuple[dict[Path, np.ndarray], dict[Path, str]]:
    """Returns each image's probabilities, averaged over the folds, and why any other has none."""
    inputs, failed = sort_out("Reading the images", lambda path: fine_tuning_input(read_image(path), model), paths)
    arrays, total = list(inputs.values()), np.zeros((len(inputs), len(model.classes)))
    with Progress("Classifying") as progress:
        for number, run in enumerate(runs):
            runtime.place(network := load_weights(build(model.backbone, len(model.classes)), run))
            for start in range(0, len(arrays), _AT_ONCE):
                progress.update((number + start / len(arrays)) / len(runs), f"fold {run.fold}")
                part = slice(start, start + _AT_ONCE)
                total[part] += probabilities_of(network, np.stack(arrays[part]), runtime)
    return dict(zip(inputs, total / len(runs), strict=True)), failed
