"""A DICOM file's stored values. This module is also pydicom's decoder for lossless and 12-bit JPEG."""

from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np
from pydicom import pixels, uid

_SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
DECODER_DEPENDENCIES = dict.fromkeys(_SYNTAXES, ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return syntax in _SYNTAXES


def decode(content: bytes, runner: Any) -> bytes:
    return imagecodecs.jpeg8_decode(content).astype(f"<u{runner.bits_allocated // 8}").tobytes()


def frames_of(dataset: Any) -> Iterator[np.ndarray]:
    """(row, column), one at a time."""
    return pixels.iter_pixels(dataset)


for _syntax in _SYNTAXES:
    pixels.get_decoder(_syntax).add_plugin("autoseg", (__name__, "decode"))
