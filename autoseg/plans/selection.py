"""selection.json: the models that `predict` uses, and what is done to their masks."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field, PositiveFloat

from autoseg.core.record import Record
from autoseg.plans.labels import Labels
from autoseg.plans.organs import names_single_organ

_LEAST_LESION_MM3 = 14  # a ball of 3 mm


class ComponentFilter(Record):
    """Components of a label below a volume are removed. With `keep_largest`, its largest component never is."""

    value: int
    below_mm3: PositiveFloat
    keep_largest: bool
    declared: bool = False  # dataset.json calls the label a single organ


def sparing_lesions(rules: Iterable[ComponentFilter], labels: Labels) -> tuple[ComponentFilter, ...]:
    """Returns the rules as far as they are safe. Only a single organ may lose more than specks.

    No dataset can show that a label is single: a tumour that is alone in every labelled case need not be in the next.
    """
    safe = []
    for rule in rules:
        if rule.declared or names_single_organ(labels.name_of(rule.value)):
            safe.append(rule)
        elif not rule.keep_largest:
            safe.append(rule.replace(below_mm3=min(rule.below_mm3, _LEAST_LESION_MM3)))
    return tuple(dict.fromkeys(safe))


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
    dice: float | None  # the choice's own over all its folds, after postprocessing; None once that no longer holds
    seen: tuple[str, ...]  # the weights of every finished fold at the time, as digests

    @property
    def name(self) -> str:
        return " + ".join(self.members)
