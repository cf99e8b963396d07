"""The interface of a handover in training, and what it does for a stage that works alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from autoseg.core.progress import Progress
from autoseg.datasets.references import Reference
from autoseg.inference.predictor import Prediction
from autoseg.inference.stage import Stage
from autoseg.plans.configuration import Configuration
from autoseg.plans.labels import Labels
from autoseg.plans.model import RoiRule, TrainingSpec
from autoseg.runtime.devices import Runtime
from autoseg.storage.workspace import Run
from autoseg.trainers.cache import Arrays, CachedCase
from autoseg.trainers.distributed import DistributedContext
from autoseg.trainers.loss import Batch, skeleton_recall, supervised_loss


@dataclass(frozen=True)
class Pair:
    """One training case, as the coarse and as the fine stage see it."""

    coarse: CachedCase
    fine: CachedCase


def each_pair(title: str, pairs: Sequence[Pair]) -> Iterator[tuple[Pair, torch.Tensor, Arrays]]:
    with Progress(title) as progress:
        for number, pair in enumerate(pairs):
            progress.update(number / len(pairs), f"{number}/{len(pairs)}")
            yield pair, torch.from_numpy(pair.coarse.open().image), pair.fine.without_previous.open()


@dataclass(frozen=True)
class Step:
    """What a loss needs beside its batch. `forward` is the network, or its compiled form."""

    model: TrainingSpec
    network: nn.Module
    forward: Callable[..., list[Tensor]]
    runtime: Runtime
    dist: DistributedContext
    class_weights: Tensor | None


class HandoverTraining:
    """Trains and validates a stage that works alone. Each kind of handover overrides what it changes."""

    predictable: ClassVar[bool] = True  # whether the time of validation is known before the network has learnt

    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration

    def prepare(self, coarse: Stage, pairs: Sequence[Pair], model: TrainingSpec, run: Run) -> RoiRule | None:
        """Runs the coarse stage on the training cases that lack its result, and stores that beside each."""
        return None

    def prepare_unseen(self, coarse: Stage, pairs: Sequence[Pair], model: TrainingSpec, run: Run) -> None:
        """Does as `prepare` did, for validation cases. Nothing that training uses may depend on them."""
        self.prepare(coarse, pairs, model, run)

    def perturb(self, rng: np.random.Generator, previous: np.ndarray) -> np.ndarray:
        """Augments a block of the coarse stage's result."""
        return previous

    def attach(self, batch: Batch, previous: Tensor, labels: Labels) -> Batch:
        """Returns the batch with the coarse stage's result in it."""
        return batch

    def loss(self, step: Step, batch: Batch, done: float) -> Tensor:
        """Returns the loss over all processes' parts of the batch, with that share of the run done."""
        recipe = self.configuration.recipe
        logits = batch.judged(step.runtime.run(step.forward, batch.images, recipe.supervised_levels))
        loss = supervised_loss(logits, batch.targets, batch.loss_mask, step.model, step.class_weights, step.dist)
        if batch.skeletons is None:
            return loss
        recall = skeleton_recall(logits[0], batch.targets * batch.skeletons, step.model, step.dist)
        return loss + recipe.skeleton_weight * (1 - recall)

    def finish(self, network: nn.Module, labels: Labels, rule: RoiRule | None) -> None:
        """Changes the trained network before it is saved."""

    def reopen(self, network: nn.Module, labels: Labels, rule: RoiRule | None) -> None:
        """Undoes `finish`, so that the network can train on."""

    def effort(self, cases: Sequence[CachedCase]) -> float | None:
        """Returns the work of predicting, relative to one sweep, if the training cases tell it."""
        return None

    def observe(self, prediction: Prediction, reference: Reference) -> Any:
        """Returns what `summarise` needs of one validation case, if anything."""

    def summarise(self, observed: Sequence[Any], labels: Labels) -> dict[str, Any]:
        """Returns the fields that this kind adds to the fold's `Outcome`."""
        return {}
