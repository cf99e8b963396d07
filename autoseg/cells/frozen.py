"""Training and running the default classifier: a head on a frozen network, whose features all folds share."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError
from torch import nn

from autoseg.cells.backbones import PretrainedWeights
from autoseg.cells.dataset import Cells
from autoseg.cells.features import FeatureExtractor, block_widths, trunk_of
from autoseg.cells.folds import Learn
from autoseg.cells.head import Head, fit_head
from autoseg.cells.model import Classifier
from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import digest, write_bytes
from autoseg.core.parallel import attempt_each, sort_out
from autoseg.core.progress import warn
from autoseg.core.units import format_duration
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import load_weights, save_tensors
from autoseg.storage.workspace import Run

_HEAD_FILE = "head.safetensors"
_JUDGED_AFTER = 0.1  # of the time that is left, since the first images are slow
_LEAST_LIKENESS = 0.05  # below this to every training image, the head gives little more than its bias


@dataclass
class Frozen:
    """`cache` keeps each image's features, for a stopped run and for other folds, classes or added images."""

    cells: Cells
    model: Classifier
    pretrained: PretrainedWeights
    runtime: Runtime
    cache: Path
    limit: float | None  # in seconds
    _features: np.ndarray | None = None

    @cached_property
    def _trunk(self) -> nn.Module:
        self.pretrained.load_into(trunk := trunk_of(self.model.backbone))
        return trunk

    def prepare(self, run: Run, validated: int, origin: float, *, resumes: bool) -> Learn:
        if self._features is None:
            self._features = self._extract(origin)
        features, cells, model = self._features, self.cells, self.model

        def learn(train: np.ndarray, val: np.ndarray) -> tuple[int, np.ndarray]:
            known = cells.labels[train], cells.slide_numbers[train]
            head = fit_head(features[train], block_widths(model.backbone), *known, len(model.classes), model.seed)
            save_tensors(run.weights_file, self._trunk.state_dict(), {"format_version": "1"})
            _save_arrays(run.folder / _HEAD_FILE, vars(head))
            return 0, head.probabilities(head.likeness(features[val])) if len(val) else np.empty(0)

        return learn

    def _extract(self, origin: float) -> np.ndarray:
        model, extractor = self.model, FeatureExtractor(self._trunk, self.model, self.runtime)
        key = digest(model.format_version, model.backbone, model.start, model.size, model.crop, self.runtime.precision)
        files = [self.cache / key / f"{content}.safetensors" for content in self.cells.contents]
        found = {}
        for file in files:
            with suppress(OSError, SafetensorError, KeyError):  # what is missing or damaged is computed again
                found[file] = safetensors.numpy.load_file(file)["features"]
        missing = {file: path for file, path in zip(files, self.cells.paths, strict=True) if file not in found}
        begun = time.monotonic()
        with closing(attempt_each("Computing the features", extractor, list(missing.values()))) as results:  # type: ignore[type-var]
            for done, (file, features) in enumerate(zip(missing, results, strict=True), 1):
                if isinstance(features, AutosegError):
                    raise features
                _save_arrays(file, {"features": features})
                found[file] = features
                if done < len(missing):
                    self._check_pace(begun - origin, time.monotonic() - begun, done / len(missing))
        return np.stack([found[file] for file in files])

    def _check_pace(self, before: float, spent: float, done: float) -> None:
        needed = before + spent / done
        if self.limit and needed > self.limit and spent > _JUDGED_AFTER * (self.limit - before):
            raise AutosegError(
                f"--time cannot be met on this device: the images' features take about {format_duration(needed)}. "
                "Give more time or leave --time out, or give a smaller --size."
            )


def classify(
    model: Classifier, runs: Sequence[Run], paths: Sequence[Path], runtime: Runtime
) -> tuple[dict[Path, np.ndarray], dict[Path, str]]:
    """Returns each image's probabilities, averaged over the folds, and why any other has none."""
    heads = [_load_head(run, model) for run in runs]
    extractor = FeatureExtractor(load_weights(trunk_of(model.backbone), runs[0]), model, runtime)
    found, failed = sort_out("Classifying", extractor, paths)
    if not found:
        return {}, failed
    features, total, nearest = np.stack(list(found.values())), np.zeros((len(found), len(model.classes))), np.zeros(1)
    for head in heads:
        total += head.probabilities(likeness := head.likeness(features))
        nearest = np.maximum(nearest, likeness.max(axis=1))
    if unlike := [path.name for path, value in zip(found, nearest, strict=True) if value < _LEAST_LIKENESS]:
        warn(
            f"Do not trust the class of {first_few(unlike)}: no training image is like that. "
            "Check the stain, the magnification and the cropping."
        )
    return dict(zip(found, total / len(heads), strict=True)), failed


def _save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    plain = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    write_bytes(path, safetensors.numpy.save(plain, {"format_version": "1"}))


def _load_head(run: Run, model: Classifier) -> Head:
    path = run.folder / _HEAD_FILE
    try:
        head = Head(**safetensors.numpy.load_file(path))
        trial = head.probabilities(head.likeness(np.zeros((1, sum(block_widths(model.backbone))))))
        if trial.shape != (1, len(model.classes)) or not np.isfinite(trial).all():
            raise ValueError("it gives no probability for each class")
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise AutosegError(
            f"{path} is missing, damaged or not the head of model.json ({str(error).splitlines()[0]}). "
            f"Restore it, or remove {run.folder} and train the fold again."
        ) from error
    return head
