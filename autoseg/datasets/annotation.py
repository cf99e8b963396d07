"""What a case says that it was annotated for: some of the labels, some of the slices, or both."""

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from autoseg.core.errors import AutosegError, unknown
from autoseg.datasets.names import values_of
from autoseg.datasets.slices import StatedSlices
from autoseg.plans.labels import Labels


@dataclass(frozen=True)
class Annotation:
    """`labels` are words as the user wrote them, or, once `resolved`, the values that those labels paint."""

    labels: tuple[str | int, ...] | None = None
    slices: StatedSlices | None = None

    def __bool__(self) -> bool:
        return bool(self.labels or self.slices)

    def resolved(self, labels: Labels) -> Self:
        if not self.labels:
            return self
        values = {value for word in self.labels for value in _values(word, labels)}
        return replace(self, labels=tuple(sorted(values)))

    def unknown(self, labels: Labels, found: Collection[int], path: Path) -> tuple[int, ...]:
        """Returns the values of the labels that are not stated, and refuses a mask that was `found` to hold one."""
        known = set(self.resolved(labels).labels or ())
        painted = labels.painted
        lacking = set(painted.values()) - known
        allowed = {value for name in painted if painted[name] in known for value in labels.targets[name]} - lacking
        if stray := sorted(set(found) & set(labels.values) - allowed) if lacking else ():
            held = labels.called(stray[0])
            raise AutosegError(
                f"{path} holds '{held}' ({stray[0]}), but its case is said to be annotated only for "
                f"{', '.join(name for name in painted if painted[name] in known) or 'other labels'}. "
                "Add that to its annotated labels, or remove it from the file."
            )
        return tuple(sorted(lacking))


def parse_labels(stated: object) -> tuple[str, ...]:
    """Returns the words in a cell of a manifest, or in a value of dataset.json."""
    parts = map(str, stated) if isinstance(stated, list) else re.split(r"[,;|\n]", str(stated).strip("[]"))
    if not (words := {part.strip().strip("'\"") for part in parts} - {""}):
        raise AutosegError("it names no label. List some, or remove the case's file of labels.")
    return tuple(sorted(words))


def parse_slices(stated: object) -> StatedSlices:
    return StatedSlices.parse(", ".join(map(str, stated)) if isinstance(stated, list) else str(stated))


def _values(word: str | int, labels: Labels) -> list[int]:
    """Returns what a word stands for: a label by its name or value, several with spaces between, or all."""
    painted = labels.painted
    if isinstance(word, int):
        return [word]
    if value := painted.get(word) or values_of([word], labels)[0]:
        return [value]
    if (number := re.fullmatch(r"([0-9]{1,9})(\.0)?", word)) and int(number[1]) in (0, *painted.values()):
        return [int(number[1])]
    if word.casefold() in ("all", "background"):
        return list(painted.values()) if word.casefold() == "all" else [0]
    with contextlib.suppress(AutosegError):
        if len(parts := word.split()) > 1:
            return [value for part in parts for value in _values(part, labels)]
    raise unknown("label", word, painted)
