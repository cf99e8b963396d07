"""Telling a bad file from a bug."""

import struct
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL.Image import DecompressionBombError

from autoseg.core.errors import AutosegError, unreadable

_PARSERS = ("pydicom", "highdicom", "nibabel", "tifffile", "PIL", "imagecodecs")
_BAD_CONTENT = (OSError, EOFError, ValueError, LookupError, RuntimeError, zlib.error, struct.error)


def is_files_fault(error: Exception) -> bool:
    """Whether a file's content caused the error. A parser may raise anything, but a TypeError of ours is a bug."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_parser = frame.f_globals["__name__"].partition(".")[0] in _PARSERS
    return isinstance(error, _BAD_CONTENT) or (in_parser and not isinstance(error, MemoryError))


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
        cause = " ".join(str(error).split("ERROR:")[-1].split())  # ITK begins with the place in its source
        raise AutosegError(f"{path} is empty, cut short or damaged ({cause}). Copy it again.") from error
