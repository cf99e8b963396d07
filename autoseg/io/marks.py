"""The mark by which a mask of autoseg's is known wherever it is copied: a digest of its voxels, in its header."""

import gzip
import hashlib
import re
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from autoseg.core.volume import bounding_box

_MARK = re.compile(rb"autoseg[0-9a-f]{8}")  # as long as NIfTI's intent_name can be
_HEADER_BYTES = 2**16


def mask_digest(mask: np.ndarray) -> str:
    """Returns a digest that a canonical mask keeps in any format, type and axis order. It is stored: never change it.

    A binary picture's 255 counts as 1.
    """
    box = bounding_box(mask)
    highest = int((part := mask[box]).max())
    if highest == 255 and len(mask) == 1 and np.isin(part, (0, 255)).all():
        part, highest = part // 255, 1
    content = hashlib.sha256(str([*mask.shape, *(end for side in box for end in (side.start, side.stop))]).encode())
    for plane in part:
        content.update(np.ascontiguousarray(plane, np.min_scalar_type(highest).newbyteorder("<")).data)
    return content.hexdigest()[:20]


def mark_for(digest: str) -> str:
    return f"autoseg{digest[:8]}"


def mark_in(path: Path) -> str | None:
    """Returns the mark in a file's header. It is searched for as text, so it may be in any field of any format."""
    with suppress(OSError, EOFError, zlib.error), path.open("rb") as file:
        head = file.read(_HEADER_BYTES)
        if head.startswith(b"\x1f\x8b"):
            file.seek(0)
            head = gzip.GzipFile(fileobj=file).read(_HEADER_BYTES)
        return found[0].decode() if (found := _MARK.search(head)) else None
    return None
