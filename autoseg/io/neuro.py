"""Analyze and NIfTI pairs, FreeSurfer's MGH, and MINC, through nibabel. Their masks are NIfTI."""

import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.volume import Opened, checked_grid
from autoseg.io import nifti
from autoseg.io.checksums import verify_if_gzip


def companions(path: Path) -> list[Path]:
    """Returns the voxels' file of a pair, and SPM's file of its orientation."""
    stem, found, _ = path.name.rpartition(".HDR" if ".HDR" in path.name else ".hdr")
    names = (f"{stem}{suffix}" for suffix in (".img", ".IMG", ".img.gz", ".mat")) if found else ()
    return [file for name in names if (file := path.with_name(name)).is_file()]


def open_file(path: Path, *, mask: bool) -> Opened:
    if path.suffix.lower() == ".hdr" and path.is_file() and not companions(path):
        raise AutosegError(f"{path} has no {path.stem}.img beside it, which would hold its voxels. Copy that too.")
    try:
        image: Any = nibabel.load(path)
    except ImportError as error:
        raise AutosegError(f"{path} is MINC 2. Run `pip install h5py`, or convert it to NIfTI.") from error
    shape, is_minc = image.shape, isinstance(image, nibabel.Minc1Image)
    header: Any = type(image).__name__
    if isinstance(image, nibabel.Nifti1Pair):
        kind = nibabel.Nifti2Header if isinstance(image.header, nibabel.Nifti2Header) else nibabel.Nifti1Header
        (header := kind.from_header(image.header))["magic"] = kind.single_magic
        grid, channels = nifti.geometry_of(header, path)
    else:
        shape = (*shape[-3:], *shape[:-3]) if is_minc else shape  # its time comes first
        channels = math.prod(shape[3:])
        grid = checked_grid((*shape, 1, 1)[:3], np.array(image.affine, float), channels, path)

    def read() -> np.ndarray:
        verify_if_gzip(*(file for file in (path, *companions(path)) if file.suffix.lower() != ".img"))
        values = np.asarray(image.dataobj)
        values = values.astype(values.dtype.newbyteorder("="))
        if is_minc:
            return values.reshape(channels, *grid.file_shape)
        return np.moveaxis(values.reshape(*grid.file_shape, channels), -1, 0)

    return Opened(grid, channels, read, header)
