"""What a fold was made from: provenance.json, which goes with its model, and cases.json, which stays behind."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Literal, Self

from autoseg.core.files import digest
from autoseg.core.record import Record

Range = tuple[float, float]
_LEAST_SHARED = 2  # landmarks: two scans may share one by chance


class FoldCases(Record):
    """cases.json: the digests of a fold's cases' files, by name. It is never exported."""

    format_version: Literal[1] = 1
    train: dict[str, str]
    scored: dict[str, str]  # its validation cases, less those that its starting model had seen


class ScanIdentity(Record):
    """What a scan is known by in any format, as in a case's record."""

    content: str | None
    landmarks: str


class Seen(Record):
    """The scans of one training. The salt keeps the digests of two models from being matched with each other."""

    salt: str
    scans: tuple[str, ...]
    landmarks: str = ""  # those of the scans, salted, with spaces between

    @classmethod
    def of(cls, contents: Iterable[str], landmarks: Iterable[str], salt: str) -> Self:
        scans = tuple(sorted({digest(salt, content) for content in contents}))
        return cls(salt=salt, scans=scans, landmarks=" ".join(sorted(_salted(landmarks, salt))))

    def holds(self, scan: ScanIdentity) -> bool:
        """Returns whether a scan is one of these, or shares a part with one."""
        return digest(self.salt, scan.content) in self.scans or self.shared(scan.landmarks) >= _LEAST_SHARED

    def shared(self, landmarks: str) -> int:
        return len(self._landmark_set & _salted(landmarks.split(), self.salt))

    @cached_property
    def _landmark_set(self) -> set[str]:
        return set(self.landmarks.split())


def _salted(landmarks: Iterable[str], salt: str) -> set[str]:
    return {hashlib.blake2s(f"{salt} {landmark}".encode(), digest_size=5).hexdigest() for landmark in landmarks}


class History(Record):
    """All that some weights have been trained on, oldest first."""

    trainings: tuple[Seen, ...] = ()
    complete: bool = True  # False if they began as a model that kept no record

    def has_seen(self, scan: ScanIdentity) -> bool:
        return scan.content is not None and any(training.holds(scan) for training in self.trainings)

    def rules_out(self, landmarks: str) -> bool:
        """Returns whether the landmarks of some of a scan's slices show already that it is new."""
        return bool(landmarks) and all(seen.landmarks and not seen.shared(landmarks) for seen in self.trainings)


class Envelope(Record):
    """The least and the most, over a model's training cases, of each of the `ScanTraits` and of each label's volume."""

    patients: int
    lows: tuple[Range, ...]
    measures: dict[str, Range]
    volumes_mm3: dict[str, Range]  # by name. They take in the model's own validation masks too.


class Round(Record):
    """A training that a fold has gone on from."""

    family: str
    steps: int


class Provenance(Record):
    """provenance.json. It holds no case's name."""

    format_version: Literal[1] = 1
    history: History
    envelope: Envelope | None = None
    rounds: tuple[Round, ...] = ()  # before this one, oldest first
