"""What a fold was made from: provenance.json, which goes with its model, and cases.json, which stays behind."""

from collections.abc import Iterable
from typing import Literal, Self

from autoseg.core.files import digest
from autoseg.core.record import Record

Range = tuple[float, float]


class FoldCases(Record):
    """cases.json: the digests of a fold's cases' files, by name. It is never exported."""

    format_version: Literal[1] = 1
    train: dict[str, str]
    scored: dict[str, str]  # its validation cases, less those that its starting model had seen


class Seen(Record):
    """The scans of one training. The salt keeps the digests of two models from being matched with each other."""

    salt: str
    scans: tuple[str, ...]

    @classmethod
    def of(cls, contents: Iterable[str], salt: str) -> Self:
        return cls(salt=salt, scans=tuple(sorted({digest(salt, content) for content in contents})))

    def holds(self, content: str) -> bool:
        return digest(self.salt, content) in self.scans


class History(Record):
    """All that some weights have been trained on, oldest first."""

    trainings: tuple[Seen, ...] = ()
    complete: bool = True  # False if they began as a model that kept no record

    def has_seen(self, content: str | None) -> bool:
        return content is not None and any(training.holds(content) for training in self.trainings)


class Envelope(Record):
    """The least and the most, over a model's training cases, of each of the `ScanTraits` and of each label's volume."""

    patients: int
    lows: tuple[Range, ...]
    measures: dict[str, Range]
    volumes_mm3: dict[str, Range]  # by name. They take in the model's own validation masks too.


class Provenance(Record):
    """provenance.json. It holds no case's name."""

    format_version: Literal[1] = 1
    history: History
    envelope: Envelope | None = None
