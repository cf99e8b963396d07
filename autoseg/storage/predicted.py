"""predicted.jsonl: the digests of the masks that a workspace's models have made, to know them in any format."""

from contextlib import suppress
from typing import Literal

import numpy as np
from pydantic import ValidationError

from autoseg.core.record import Record
from autoseg.io.marks import mask_digest
from autoseg.storage.workspace import Workspace


class _Line(Record):
    format_version: Literal[1] = 1
    mask: str
    accepted: bool = False  # whether the user has said that it is right as it is


def remember(space: Workspace, mask: np.ndarray, *, accepted: bool = False) -> None:
    """Adds a line, which shards can do side by side. An empty mask is left out, as any empty label would equal it."""
    if mask.any():
        line = _Line(mask=mask_digest(mask), accepted=accepted).model_dump_json()
        with suppress(OSError), space.predicted_file.open("a") as file:  # a read-only workspace still predicts
            file.write(f"{line}\n")


def remembered(space: Workspace) -> dict[str, bool]:
    """Returns the masks' digests, each with whether the user has accepted it."""
    masks: dict[str, bool] = {}
    for text in space.predicted_file.read_bytes().splitlines() if space.predicted_file.exists() else ():
        with suppress(ValidationError):  # a full disk leaves half a line
            line = _Line.model_validate_json(text)
            masks[line.mask] = masks.get(line.mask, False) or line.accepted
    return masks
