"""The one place where files become volumes, and masks become files."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.spatialimages import HeaderDataError
from PIL.Image import DecompressionBombError

from autoseg.errors import AutosegError, unreadable
from autoseg.images import nifti, pictures
from autoseg.images.volume import Volume

NIFTI_SUFFIXES = (".nii.gz", ".nii")
SUFFIXES = (*NIFTI_SUFFIXES, ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
KNOWN_FORMATS = f"autoseg reads {', '.join(SUFFIXES)}"
_BROKEN = (OSError, EOFError, ValueError, LookupError, SyntaxError, zlib.error, HeaderDataError)


def suffix_of(path: Path) -> str:
    """The image suffix as it is written, or "" for any other file."""
    return next((path.name[-len(s) :] for s in SUFFIXES if path.name.lower().endswith(s)), "")


def stem_of(path: Path) -> str:
    return path.name.removesuffix(suffix_of(path))


def is_nifti(path: Path) -> bool:
    return suffix_of(path).lower() in NIFTI_SUFFIXES


def list_images(folder: Path) -> list[Path]:
    """The images in a folder, without hidden files such as the `._scan.nii.gz` of macOS."""
    return sorted(p for p in folder.iterdir() if suffix_of(p) and p.name[0] != "." and not p.is_dir())


def _read(path: Path, *, mask: bool) -> Volume:
    if not suffix_of(path):
        raise AutosegError(f"{path} is not in a known format: {KNOWN_FORMATS}.")
    try:
        return (nifti.read if is_nifti(path) else pictures.read)(path, mask=mask)
    except (FileNotFoundError, PermissionError) as error:
        raise unreadable(path, error) from error
    except DecompressionBombError as error:
        raise AutosegError(f"{path} is too large a picture. Cut it into tiles.") from error
    except _BROKEN as error:
        cause = " ".join(str(error).split())
        raise AutosegError(f"{path} is empty, cut short or damaged ({cause}). Copy it again.") from error


def read_scan(paths: Sequence[Path]) -> Volume:
    """One scan from the files of its channels. Its values are finite, and keep their type where they can."""
    first, *others = volumes = [_read(path, mask=False) for path in paths]
    for other in others:
        if not first.grid.matches(other.grid):
            raise AutosegError(
                f"{other.path} is on another grid than {first.path.name}. "
                "Register and resample a scan's channels to one grid."
            )
    data = np.concatenate([volume.data for volume in volumes]) if others else first.data
    if data.dtype.kind == "f":
        data = np.require(data, np.float32, "W")
        for channel in data:
            if not (finite := np.isfinite(channel)).all():
                # Missing data is most like what lies outside the body: the lowest value.
                channel[~finite] = channel[finite].min() if finite.any() else 0
    return replace(first, data=data)


def read_mask(path: Path) -> Volume:
    """A label map of one channel, as whole numbers from 0."""
    volume = _read(path, mask=True)
    data = volume.data
    if len(data) != 1:
        raise AutosegError(f"{path} has {len(data)} channels. Save the labels as one map of whole numbers.")
    if data.dtype.kind == "f":
        whole = np.rint(data)
        with np.errstate(invalid="ignore"):
            wrong = data[~(np.abs(data - whole) < 1e-2)]
        if len(wrong):
            raise AutosegError(
                f"{path} holds the value {wrong[0]:g}, but labels are whole numbers. "
                "If it was resampled, do that again with nearest-neighbour interpolation."
            )
        data = whole
    low, high = int(data.min()), int(data.max())
    if low < 0 or high >= 2 * pictures.COLOUR:
        raise AutosegError(
            f"{path} holds the label {low if low < 0 else high}. "
            f"Renumber the labels: they run from 0 (background) to {2 * pictures.COLOUR - 1:,}."
        )
    return replace(volume, data=data.astype(np.min_scalar_type(high), copy=False))


def mask_suffix(scan: Path, highest_label: int) -> str:
    """The scan's own suffix where its format can hold the labels, else PNG, or TIFF beyond 16 bits."""
    suffix = suffix_of(scan)
    if 2**16 <= highest_label < pictures.COLOUR and not is_nifti(scan):
        return suffix if suffix.lower().startswith(".tif") else ".tif"
    lossy = suffix.lower() in (".jpg", ".jpeg") or (suffix.lower() == ".bmp" and highest_label > 255)
    return ".png" if lossy else suffix


def encode_mask(mask: np.ndarray, scan: Volume, suffix: str) -> bytes:
    """The file of a canonical (z, y, x) mask, on its scan's grid."""
    return pictures.encode(mask, suffix) if scan.is_picture else nifti.encode(mask, scan, suffix)
