"""model.json: all that a fold was trained with, and so all that prediction needs beside the weights."""

from typing import Literal

from autoseg.datasets.labels import Labels
from autoseg.plans.configuration import Configuration
from autoseg.plans.plan import Length
from autoseg.plans.preparation import Preparation
from autoseg.plans.record import Record
from autoseg.storage.files import digest


class Model(Record):
    format_version: Literal[1] = 1
    labels: Labels
    preparation: Preparation
    configuration: Configuration
    length: Length
    seed: int
    data: str  # a digest of the fold's training and validation files

    @property
    def family(self) -> str:
        """The same for the folds of one plan and budget, which make an ensemble."""
        return digest(self.labels, self.preparation, self.configuration, self.length)


class Outcome(Record):
    """outcome.json, whose presence marks a finished fold."""

    format_version: Literal[1] = 1
    steps: int
    seconds: float
    loading_share: float  # of the training steps' time, spent on loading and augmenting
    dice: float | None  # the mean over the validation cases, if there are any
