"""Writing masks and other results without ever overwriting a file of the user's."""

import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from autoseg.core.errors import AutosegError
from autoseg.core.files import atomic, file_digest, read_json, unused_path, write_json
from autoseg.core.progress import warn
from autoseg.core.record import Record

State = Literal["absent", "current", "outdated", "corrected", "foreign"]


class Measures(Record):
    """A mask's row in volumes.csv."""

    case: str
    amounts: dict[str, float]  # by a label's name, with the unit
    confidence: float


class _Receipt(Record):
    """For each content that autoseg last wrote under a name: a digest of the scan and model behind it."""

    format_version: Literal[1] = 1
    origins: dict[str, str]
    measures: dict[str, Measures] = Field(default={})  # by content too


@dataclass(frozen=True)
class Output:
    """A mask's path. Its receipt lies in the hidden folder `.autoseg` beside it."""

    path: Path
    origin: str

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

    def write(self, content: bytes, measures: Measures | None = None) -> None:
        """Writes the mask. A file of the user's that is in the way is moved."""
        previous = {}
        state = self.state()
        with atomic(self.path) as partial:
            partial.write_bytes(content)
            if state in ("corrected", "foreign"):
                moved = self.path.rename(unused_path(self.path.parent / "replaced", self.path.name))
                warn(f"{self.path} was yours: it is kept as {moved}.")
            elif state != "absent":
                old = file_digest(self.path)
                previous = {old: self._read().origins[old]}
            # The receipt comes first and knows both masks, so a kill between the two writes loses neither.
            new = file_digest(partial)
            receipt = _Receipt(origins={**previous, new: self.origin}, measures={new: measures} if measures else {})
            write_json(self._receipt, receipt)

    def discard(self, *states: State) -> None:
        """Removes a file of autoseg's own that is in one of those states, since it no longer holds."""
        if self.state() in states:
            self.path.unlink()
            self._receipt.unlink()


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
