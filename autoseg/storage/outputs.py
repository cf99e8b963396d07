"""Writing masks and other results without ever overwriting a file of the user's."""

import contextlib
import itertools
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import Field

from autoseg.core.errors import AutosegError, unwritable
from autoseg.core.files import atomic, file_digest, read_json, unused_path, write_json
from autoseg.core.progress import warn
from autoseg.core.record import Record

State = Literal["absent", "current", "outdated", "corrected", "foreign"]


class Measures(Record):
    """A mask's row in volumes.csv."""

    case: str
    amounts: dict[str, float]  # by a label's name, with the unit
    confidence: float | None  # None for a mask that was made to be scored
    warning: str = ""  # why the scan or the mask is unlike those of the model's training
    series: tuple[str, str] | None = None  # the folder and description of a DICOM series


class Source(Record):
    """What a predicted mask was made from. The first three are digests."""

    scan: str  # of its files
    place: str  # of its path
    model: str
    labels: dict[str, tuple[int, ...]]
    trained_on: bool = False  # whether the model was trained on the scan's patient, so that no score of it counts


class _Receipt(Record):
    """For each content that autoseg last wrote under a name: a digest of the scan and model behind it."""

    format_version: Literal[1] = 1
    origins: dict[str, str]
    measures: dict[str, Measures] = Field(default={})  # by content too
    sources: dict[str, Source] = Field(default={})  # likewise; the first release kept none


@dataclass(frozen=True)
class Output:
    """A mask's path. Its receipt lies in the hidden folder `.autoseg` beside it."""

    path: Path
    origin: str
    source: Source | None = None

    @property
    def _receipt(self) -> Path:
        return self.path.parent / ".autoseg" / f"{self.path.name}.json"

    def _read(self) -> _Receipt:
        try:
            return read_json(self._receipt, _Receipt)
        except AutosegError:
            return _Receipt(origins={})  # without a receipt, whatever lies there is the user's

    def measures(self) -> Measures | None:
        """Returns the mask's measures, unless it has changed since they were taken."""
        known = self._read().measures
        return known.get(file_digest(self.path)) if known and self.path.is_file() else None

    def state(self) -> State:
        if not os.path.lexists(self.path) or (self.path.is_file() and not self.path.stat().st_size):
            return "absent"
        origins = self._read().origins
        if not origins or not self.path.is_file():
            return "foreign"
        if (origin := origins.get(file_digest(self.path))) is None:
            return "corrected"
        return "current" if origin == self.origin else "outdated"

    def made_from(self) -> Source | None:
        """Returns the source of the mask that lies here, also if the user has corrected it since."""
        sources = self._read().sources if self.path.is_file() else {}
        return sources.get(file_digest(self.path), [*sources.values()][-1]) if sources else None

    def labels(self) -> dict[str, tuple[int, ...]] | None:
        """Returns the values of the mask's labels by name, if its receipt has them."""
        return source.labels if (source := self.made_from()) else None

    def is_of_same_scan(self) -> bool:
        """Whether the mask that lies here is known to be of this output's scan."""
        if self.source and (earlier := self.made_from()):
            return earlier.scan == self.source.scan
        return self.origin in self._read().origins.values()

    def lost_labels(self) -> list[str]:
        """Returns the labels of the mask that lies here which this output would not hold."""
        if not self.source or not (measures := self.measures()):
            return []
        return [name for column in measures.amounts if (name := column.rpartition(" (")[0]) not in self.source.labels]

    def write(self, content: bytes, measures: Measures | None = None) -> None:
        """Writes the file. What is in the way is moved, if it is the user's, another scan's, or holds other labels."""
        with _turn(self.path.parent), atomic(self.path) as partial:
            partial.write_bytes(content)
            state, old = self.state(), self._read()
            if state in ("corrected", "foreign"):
                self.set_aside("was yours")
            elif state == "outdated" and self.source and (self.lost_labels() or not self.is_of_same_scan()):
                self.set_aside("may be of another scan, or hold other labels")
            # The receipt comes first and knows both masks, so a kill between the two writes loses neither.
            kept = [file_digest(self.path)] if self.state() != "absent" else []
            new = file_digest(partial)
            sources = {key: old.sources[key] for key in kept if key in old.sources and key != new}
            receipt = _Receipt(
                origins={key: old.origins[key] for key in kept} | {new: self.origin},
                measures={new: measures} if measures else {},
                sources=sources | ({new: self.source} if self.source else {}),
            )
            write_json(self._receipt, receipt)

    def copy_into(self, folder: Path) -> None:
        """Writes the mask into another folder, with its receipt."""
        Output(folder / self.path.name, self.origin, self.made_from()).write(self.path.read_bytes(), self.measures())

    def note_source(self) -> None:
        """Adds the source to a receipt of the first release, once the mask is known to be of this scan."""
        if self.source and not (receipt := self._read()).sources:
            sources = {key: self.source for key, origin in receipt.origins.items() if origin == self.origin}
            with contextlib.suppress(AutosegError):
                write_json(self._receipt, receipt.replace(sources=sources))

    def set_aside(self, why: str) -> None:
        moved = self.path.rename(unused_path(self.path.parent / "replaced", self.path.name))
        warn(f"{self.path} {why}: it is kept as {moved}.")

    def discard(self, *states: State) -> None:
        """Removes a file of autoseg's own that is in one of those states, since it no longer holds."""
        if self.state() in states:
            self.path.unlink()
            self._receipt.unlink()


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Lets one writer at a time look at what lies in a folder, and change it."""
    lock = FileLock(folder / ".autoseg" / ".turn")
    try:
        (folder / ".autoseg").mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise unwritable(folder, error) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def reserved(folder: Path, model: str) -> Iterator[None]:
    """Keeps other models from writing to a folder meanwhile. Shards of one model may share it."""
    lock = FileLock(path := folder / ".autoseg" / f".writer-{model}-{uuid.uuid4().hex[:8]}")
    with _turn(folder):
        for other in path.parent.glob(".writer-*"):
            try:
                with FileLock(other, timeout=0):  # its process was killed
                    pass
                other.unlink(missing_ok=True)
            except Timeout:
                if other.name.split("-")[1] != model:
                    raise AutosegError(f"Another model is writing to {folder}. Wait, or choose another -o.") from None
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
        path.unlink(missing_ok=True)


def save_result(path: Path, content: bytes, origin: str = "") -> Path:
    """Replaces only what autoseg wrote there. Beside a file of the user's it takes another name, which it returns."""
    for mark in itertools.chain(("", ".new"), (f".new{number}" for number in itertools.count(2))):
        name = re.sub(r"(?=(\.nii)?\.\w+$)|$", mark, path.name, count=1)
        if (output := Output(path.with_name(name), origin)).state() not in ("foreign", "corrected"):
            break
    if output.path != path:
        warn(f"{path} is yours, or you have changed it. The new one is {output.path.name}.")
    output.write(content)
    return output.path


def measures_in(folder: Path) -> dict[str, Measures]:
    """Returns the measures by the masks' file names, whichever run or shard made them."""
    names = sorted(receipt.name.removesuffix(".json") for receipt in folder.glob(".autoseg/[!.]*.json"))
    return {name: measures for name in names if (measures := Output(folder / name, "").measures())}
