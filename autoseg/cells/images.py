"""Finding and reading images of cells, and which of them share a slide."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.datasets.scans import name_of
from autoseg.io.dicom.tree import files_under
from autoseg.io.formats import format_of, read_scan


def find_images(source: Path) -> list[Path]:
    """Returns the images at any depth, without Herlev's masks, which lie beside `name.BMP` as `name-d.bmp`."""
    if not source.exists():
        raise AutosegError(f"{source} does not exist. Give an image, or a folder of images.")
    if not source.is_dir():
        return [source]
    paths = [path for path in files_under(source) if format_of(path) in ("pictures", "tiff")]
    if not (paths := [path for path in paths if not path.name.lower().endswith("-d.bmp")]):
        raise AutosegError(f"{source} holds no images: PNG, JPEG, BMP or TIFF.")
    return paths


def read_image(path: Path) -> np.ndarray:
    """Returns (row, column, RGB) in 8 bits. Deeper values are scaled by their highest."""
    scan = read_scan([path])
    if not scan.is_picture or len(scan.data) not in (1, 3):
        raise AutosegError(f"{path} is no grey or colour picture. Save each cell as one.")
    pixels = np.moveaxis(scan.data[:, 0], 0, -1)
    if pixels.dtype != np.uint8:
        pixels = np.rint(np.clip(pixels / max(float(pixels.max()), 1e-12), 0, 1) * 255).astype(np.uint8)
    return pixels.repeat(3 // len(scan.data), axis=-1)


def names_of(paths: Sequence[Path], root: Path) -> list[str]:
    """Returns each file's name, or its path where several have that name."""
    counts = Counter(map(name_of, paths))
    return [name_of(path) if counts[name_of(path)] == 1 else path.relative_to(root).as_posix() for path in paths]


def slide_of(path: Path) -> str:
    """Returns the name before its last dash, or the first number of a name like Herlev's.

    There the second number is a field of view. Fields overlap, so one cell can stand under two of them.
    """
    herlev = re.fullmatch(r"(\d{9})-\d{9}-\d{3}", name_of(path))
    return herlev[1] if herlev else name_of(path).rpartition("-")[0]


def content_of(pixels: np.ndarray) -> str:
    return hashlib.sha256(str(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:20]
