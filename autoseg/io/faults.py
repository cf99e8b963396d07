"""Telling a bad file from a bug."""

import re
import struct
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isal.isal_zlib import error as IsalError
from PIL.Image import DecompressionBombError

from autoseg.core.errors import AutosegError, unreadable

_PARSERS = ("pydicom", "highdicom", "nibabel", "tifffile", "PIL", "imagecodecs")
_BAD_CONTENT: Any = (OSError, EOFError, ValueError, LookupError, RuntimeError, zlib.error, IsalError, struct.error)
_OF_ANOTHER_FORMAT = re.compile(r"\.(nii|gz|nrrd|mha|tiff?|png|jpe?g)$", re.IGNORECASE)  # DICOM may have any other name
_MAGIC = {
    "DICOM": (128, b"DICM", ()),
    "NIfTI": (344, b"n+1\0", (".nii", ".nii.gz")),
    "NRRD": (0, b"NRRD", (".nrrd", ".nhdr")),
    "MetaImage": (0, b"ObjectType", (".mha", ".mhd")),
    "a PNG": (0, b"\x89PNG", (".png",)),
    "a JPEG": (0, b"\xff\xd8\xff", (".jpg", ".jpeg")),
    "a gzip archive": (0, b"\x1f\x8b", (".gz", ".mgz", ".nii")),
    "a zip archive": (0, b"PK\x03\x04", (".npz",)),
    "a Git LFS pointer": (0, b"version https://git-lfs", ()),
}


def is_files_fault(error: Exception) -> bool:
    """Whether a file's content caused the error. A parser may raise anything, but a TypeError of ours is a bug."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_parser = frame.f_globals.get("__name__", "").partition(".")[0] in _PARSERS
    return isinstance(error, _BAD_CONTENT) or (in_parser and not isinstance(error, MemoryError))


def _other_format(path: Path) -> str | None:
    """Returns what the file's first bytes say that it is, if its suffix says otherwise."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(348)
        for kind, (offset, magic, suffixes) in _MAGIC.items():
            if start.startswith(magic, offset) and not path.name.lower().endswith(suffixes):
                return kind if kind != "DICOM" or _OF_ANOTHER_FORMAT.search(path.name) else None
    return None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what the libraries raise on a bad file into a message."""
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise unreadable(path, error) from error
    except DecompressionBombError as error:
        raise AutosegError(f"{path} is too large a picture. Cut it into tiles.") from error
    except Exception as error:
        if not is_files_fault(error):
            raise
        if kind := _other_format(path):
            raise AutosegError(f"{path} holds {kind}, whatever its suffix says. Rename it, or unpack it.") from error
        cause = " ".join(str(error).split("ERROR:")[-1].split())  # ITK begins with the place in its source
        raise AutosegError(f"{path} is empty, cut short or damaged ({cause}). Copy it again.") from error
