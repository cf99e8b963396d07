"""selection.json: the models that `predict` uses, and what is done to their masks."""

from typing import Literal

from pydantic import Field, PositiveFloat

from autoseg.core.record import Record


class ComponentFilter(Record):
    """Components of a label below a volume are removed. With `keep_largest`, its largest component never is."""

    value: int
    below_mm3: PositiveFloat
    keep_largest: bool


class Member(Record):
    family: str
    weights: dict[str, str]  # their digests, by fold


class Selection(Record):
    format_version: Literal[1] = 1
    members: dict[str, Member] = Field(min_length=1, max_length=2)  # by configuration
    postprocessing: tuple[ComponentFilter, ...]
    fast: bool = False  # predicting as with --fast cost no label any Dice
    folds: tuple[str, ...]  # those that every candidate was scored on
    candidates: dict[str, float]  # their mean Dice, before postprocessing
    dice: float  # the choice's own over all its folds, after postprocessing
    seen: tuple[str, ...]  # the weights of every finished fold at the time, as digests

    @property
    def name(self) -> str:
        return " + ".join(self.members)
