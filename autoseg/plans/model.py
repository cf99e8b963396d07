"""model.json: all that a fold was trained with, and so all that prediction needs beside the weights."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from autoseg.core.files import digest
from autoseg.core.record import Record, Share
from autoseg.core.volume import Grid, check_resampled
from autoseg.plans.configuration import Configuration, InferenceConfig
from autoseg.plans.labels import Labels
from autoseg.plans.plan import Length
from autoseg.plans.preparation import Preparation


class Parent(Record):
    """The earlier stage that a stage was trained on, and is valid with."""

    configuration: str  # these are digests
    weights: str


class ModelSpec(Record):
    """What prediction needs beside the weights."""

    labels: Labels
    preparation: Preparation
    configuration: InferenceConfig

    @property
    def learnt(self) -> Labels:
        return self.configuration.learnt(self.labels)

    @property
    def inputs(self) -> int:
        return self.configuration.inputs(len(self.preparation.channels), self.labels)

    def admit(self, grid: Grid, path: Path) -> None:
        """Refuses from its header a scan that is past the limit once it is resampled."""
        order = self.preparation.axes_for(grid, len(self.configuration.spacing))
        shape, spacing = tuple(grid.shape[axis] for axis in order), tuple(grid.spacing[axis] for axis in order)
        shape = self.configuration.shape_for(shape, spacing)
        check_resampled(grid, shape, len(self.preparation.channels), path)


class TrainingSpec(ModelSpec):
    format_version: Literal[1] = 1
    configuration: Configuration
    length: Length
    seed: int
    data: str  # a digest of the fold's training and validation files
    parent: Parent | None = None
    init: str | None = None  # a digest of the weights that it started from
    continues: str | None = None  # the family of those weights, if they were this fold's own

    @property
    def family(self) -> str:
        """The same for the folds of one plan and budget, which make an ensemble."""
        coarse = self.parent and self.parent.configuration
        return digest(
            self.labels, self.preparation, self.configuration, self.length, coarse, self.continues or self.init
        )


class RoiRule(Record):
    """region.json: how a candidate region is drawn, as measured on the fold's training cases."""

    format_version: Literal[1] = 1
    body_level: PositiveFloat | None  # None: no threshold kept all the labels, so the body is the whole scan
    dilation_mm: PositiveFloat | None  # None: no dilation reached the recall, so the whole body is searched
    class_weights: tuple[NonNegativeFloat, ...] | None


class TrainState(Record):
    """How far a run has come, summed over every time that it was resumed."""

    format_version: Literal[1] = 1
    steps: int = 0
    done: float = 0.0  # the share of the schedule
    seconds: float = 0.0
    step_seconds: float = 0.0
    loading_seconds: float = 0.0
    loss_scale: float = 2.0**16  # for fp16
    rate: float = 1.0  # of the recipe's learning rate, lowered where the run has diverged


class Searched(Record):
    """The candidate regions of the validation cases."""

    recall: Share | None  # of all their labelled voxels
    tiles: int
    sweep_tiles: int  # what the same window lays over the whole scans


class Iterated(Record):
    """How a stage that iterates did on the validation cases."""

    coarse_dice: float | None
    rounds: float  # the mean


class Outcome(Record):
    """outcome.json, whose presence marks a finished fold."""

    format_version: Literal[1] = 1
    steps: int
    seconds: float
    loading_share: float  # of the training steps' time, spent on loading and augmenting
    dice: float | None  # the mean over the validation cases, if there are any
    searched: Searched | None = None
    iterated: Iterated | None = None
    trained_for: str | None = None  # a digest of the later stage's run, if this one came out of its time


class Curves(Record):
    """curves.json: steps and values, by what was measured."""

    format_version: Literal[1] = 1
    series: dict[str, list[tuple[int, float]]] = Field(default={})
