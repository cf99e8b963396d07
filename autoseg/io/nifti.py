"""NIfTI files."""

import io
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip

from autoseg.core.errors import AutosegError
from autoseg.core.units import format_shape
from autoseg.core.volume import Grid, Opened, Volume, check_size, checked_grid
from autoseg.io.checksums import GZIP

_MILLIMETRES = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_PIECE = 2**21


def open_file(path: Path, *, mask: bool) -> Opened:
    def stream() -> Any:
        with path.open("rb") as file:  # browsers and archivers unpack a file, or pack it, and keep its name
            return igzip.open(path) if file.read(2) == GZIP else path.open("rb")

    with stream() as file:
        header = _read_header(file)
    grid, channels = geometry_of(header, path)

    def read() -> np.ndarray:
        with stream() as file:
            data = _read_values(file, header, channels * math.prod(grid.file_shape), np.float64 if mask else np.float32)
            while file.read(_PIECE):  # gzip compares its checksum only at the end, which damage may have moved
                pass
        return np.moveaxis(data.reshape(*grid.file_shape, channels, order="F"), -1, 0)

    return Opened(grid, channels, read, header)


def geometry_of(header: Any, what: object) -> tuple[Grid, int]:
    """The grid, and the number of channels."""
    shape = tuple(int(n) for n in header.get_data_shape())
    check_size(shape, str(what))
    if header.get_data_dtype().kind not in "iuf" or sum(n > 1 for n in shape[3:]) > 1:
        raise AutosegError(
            f"{what} holds {format_shape(shape)} values of type {header.get_data_dtype()}. "
            "Save it as real numbers in up to three axes, with channels on a fourth."
        )
    grid_shape, channels = (*shape, 1, 1)[:3], math.prod(shape[3:])
    return checked_grid(grid_shape, _affine(header, grid_shape), channels, what), channels


def header_of(scan: Volume) -> Any:
    """Returns the scan's NIfTI header, or for another format a new one that states its grid."""
    if isinstance(scan.header, nibabel.Nifti1Header):
        return scan.header
    header, affine = nibabel.Nifti1Header(), scan.grid.file_affine
    header.set_data_shape(scan.grid.file_shape)
    directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    header.set_qform(affine, int(np.allclose(directions.T @ directions, np.eye(3), atol=1e-4)))  # it cannot shear
    header.set_sform(affine, 1)
    header.set_xyzt_units("mm")
    return header


def _read_values(file: Any, header: Any, count: int, real: type) -> np.ndarray:
    """Reads in chunks, since nibabel would hold the whole twice, and scale it in double precision."""
    proxy = nibabel.arrayproxy.ArrayProxy(file, header, mmap=False).reshape((count,))
    whole = proxy.dtype.kind != "f" and (proxy.slope, proxy.inter) == (1, 0)
    values = np.empty(count, proxy.dtype.newbyteorder("=") if whole else real if proxy.dtype != "f4" else np.float32)
    with np.errstate(over="ignore"):
        for start in range(0, count, _PIECE):
            values[start : start + _PIECE] = proxy[start : start + _PIECE]
    return values


def stated_spacing(scan: Volume, *, in_millimetres: bool) -> tuple[float, ...]:
    """The header's pixdim to its last digit, on the canonical axes, as other tools read it."""
    if not isinstance(scan.header, nibabel.Nifti1Header):
        return scan.grid.spacing
    unit = _MILLIMETRES.get(int(scan.header["xyzt_units"]) & 7, 1.0) if in_millimetres else 1
    stated = (abs(float(scan.header["pixdim"][axis + 1])) * unit for axis in scan.grid.axes)
    return tuple(
        size if 0 < size < math.inf else actual for size, actual in zip(stated, scan.grid.spacing, strict=True)
    )


def _read_header(file: Any) -> Any:
    """The header as it is stored. nibabel's own checks would turn a spacing of 0 into 1."""
    block = file.read(nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if kind.may_contain_header(block):
            return kind(block[: kind.sizeof_hdr], check=False)
    raise ValueError("it has no NIfTI header")


def _affine(header: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The sform, unless only the qform or the bare spacing agrees with pixdim."""
    pixdim = np.abs(header["pixdim"][1:4]).astype(float)
    flat = np.array(shape) == 1
    pixdim[flat & ~(pixdim > 0)] = 1
    affine = np.diag([*pixdim, 1.0])
    if header["qform_code"] > 0 and (pixdim > 0).all():
        mended = header.copy()
        mended["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *pixdim]
        affine = mended.get_qform()
    if header["sform_code"] > 0:
        sform = header.get_sform()
        agrees = np.allclose(np.linalg.norm(sform[:3, :3], axis=0), pixdim, rtol=1e-2)
        alone = header["qform_code"] == 0 or not (pixdim > 0).all()
        if agrees or (alone and not np.allclose(sform[:3, :3], np.eye(3))):
            affine = sform
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    return affine


def encode(values: np.ndarray, scan: Volume, suffix: str, slope: float = 1, mark: str = "") -> bytes:
    """A canonical mask, or maps (channel, z, y, x), under the scan's header: only what describes the values changes."""
    header, maps = header_of(scan).copy(), values.reshape(-1, *values.shape[-3:])
    header["dim"][0] = 4 if len(maps) > 1 else min(header["dim"][0], 3)
    header["dim"][4:] = len(maps), 1, 1, 1
    header.set_data_dtype(values.dtype)
    header.set_slope_inter(slope, 0)
    header.set_intent("none", name=mark)
    for field in ("cal_min", "cal_max", "vox_offset"):
        header[field] = 0
    head, content = io.BytesIO(), io.BytesIO()
    header.write_to(head)
    packed = suffix.lower().endswith(".gz")
    with igzip.IGzipFile("", "wb", 1, content, mtime=0) if packed else nullcontext(content) as file:
        file.write(head.getvalue())
        for data in map(scan.grid.to_file, maps):
            for start in range(0, data.shape[2], 8):
                file.write(data[:, :, start : start + 8].astype(header.get_data_dtype(), copy=False).tobytes(order="F"))
    return content.getvalue()
