"""Writing masks without ever overwriting a file of the user's."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autoseg.errors import AutosegError
from autoseg.plans.record import Record
from autoseg.storage.files import atomic, file_digest, read_json, unused_path, write_json

State = Literal["absent", "current", "outdated", "corrected", "foreign"]


class _Receipt(Record):
    """For each content that autoseg last wrote under a name: a digest of the scan and model behind it."""

    format_version: Literal[1] = 1
    origins: dict[str, str]


@dataclass(frozen=True)
class Output:
    """A mask's path. Its receipt lies in the hidden folder `.autoseg` beside it."""

    path: Path
    origin: str

    @property
    def _receipt(self) -> Path:
        return self.path.parent / ".autoseg" / f"{self.path.name}.json"

    def _origins(self) -> dict[str, str]:
        try:
            return read_json(self._receipt, _Receipt).origins
        except AutosegError:
            return {}  # without a receipt, whatever lies there is the user's

    def state(self) -> State:
        if not os.path.lexists(self.path):
            return "absent"
        origins = self._origins()
        if not origins or not self.path.is_file():
            return "foreign"
        if (origin := origins.get(file_digest(self.path))) is None:
            return "corrected"
        return "current" if origin == self.origin else "outdated"

    def write(self, content: bytes) -> Path | None:
        """Writes the mask. A file of the user's that is in the way is moved, and its new path returned."""
        moved, previous = None, {}
        state = self.state()
        with atomic(self.path) as partial:
            partial.write_bytes(content)
            if state in ("corrected", "foreign"):
                moved = self.path.rename(unused_path(self.path.parent / "replaced", self.path.name))
            elif state != "absent":
                old = file_digest(self.path)
                previous = {old: self._origins()[old]}
            # The receipt comes first and knows both masks, so a kill between the two writes loses neither.
            write_json(self._receipt, _Receipt(origins={**previous, file_digest(partial): self.origin}))
        return moved
