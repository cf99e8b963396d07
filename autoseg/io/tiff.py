"""TIFF stacks. They have no orientation, and are taken as ImageJ shows a scan: x to the left, y to the back."""

import io
import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from pydantic import BaseModel

from autoseg.core.errors import AutosegError
from autoseg.core.files import read_json
from autoseg.core.units import millimetres_in
from autoseg.core.volume import LPS, Opened, Stack, Volume, checked_grid
from autoseg.io import pictures

_RESOLUTION_UNITS = {2: 25.4, 3: 10.0, 4: 1.0, 5: 1e-3}
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it logs the faults that are raised here


class _Sidecar(BaseModel):
    spacing: tuple[float, float, float]  # z, y, x


def companions(path: Path) -> list[Path]:
    """Returns `case.json`, in which nnU-Net keeps the spacing of `case.tif` and of `case_0000.tif`."""
    names = (path.stem, re.sub(r"_[0-9]{4}$", "", path.stem))
    return [file for name in names if (file := path.with_name(f"{name}.json")).is_file()][:1]


def open_file(path: Path, *, mask: bool) -> Opened:
    with tifffile.TiffFile(path) as file:
        file.filehandle.seek(file.pages.next_page_offset)
        if not file.pages or file.filehandle.read(4) != bytes(4):  # tifffile would give the pages that it has
            raise ValueError("it ends before its last page")
        series, imagej = file.series[0], file.imagej_metadata or {}
        axes, shape = series.axes, series.shape
        appended = len(file.series) > 1 and all(other.shape == shape for other in file.series) and len(series) == 1
        if appended:  # written page by page
            axes, shape = f"Z{axes}", (len(file.series), *shape)
        if imagej.get("images", 1) > math.prod(n for a, n in zip(axes, shape, strict=True) if a not in "YXS"):
            raise ValueError("it has fewer pages than it says")
        coloured = series.keyframe.photometric == tifffile.PHOTOMETRIC.RGB and axes.endswith("S")
        if (axes == "YX" and series.dtype.itemsize < 8) or (axes == "YXS" and coloured and series.dtype == np.uint8):
            return pictures.open_file(path, mask=mask)
        depth = next((axis for axis in "ZIQT" if axis in axes), "")
        # Saved without naming its axes, a stack passes for channels or, with three or four slices, for colours.
        if not depth and axes in ("CYX", "SYX") and imagej.get("mode") != "composite" and not file.is_ome:
            depth = axes[0]
        if not depth and (companions(path) or "spacing" in imagej) and len(axes) == 3:
            axes, depth = "ZYX", "Z"
        spacing = _spacing(file, path) if depth else (1, 1, 1)
    order = [axes.rindex(axis) for axis in f"XY{depth}"]
    others = [axis for axis in range(len(axes)) if axis not in order]
    if sum(shape[axis] > 1 for axis in others) > 1:
        raise AutosegError(f"{path} has the axes {axes}. Save each time point or position as a file of its own.")
    channels, size = math.prod(shape[axis] for axis in others), (*(shape[axis] for axis in order), 1)[:3]
    grid = checked_grid(size, (LPS if depth else np.eye(4)) @ np.diag([*spacing, 1.0]), channels, path)

    def read() -> np.ndarray:
        data = tifffile.imread(path, key=range(shape[0])) if appended else tifffile.imread(path)
        data = data.reshape(shape).transpose(*others, *order).reshape(channels, *size)
        data = data[:3] if coloured else data
        data = data[:1] if coloured and (data == data[0]).all() else data
        return data.view(np.uint8) if data.dtype == bool else data

    return Opened(grid, channels, read, Stack() if depth else None)


def _spacing(file: Any, path: Path) -> tuple[float, ...]:
    """Returns the spacing along x, y and z in millimetres."""
    if sidecars := companions(path):
        return read_json(sidecars[0], _Sidecar).spacing[::-1]
    if file.is_ome:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        sizes = [
            float(pixels[key]) * millimetres_in(pixels.get(f"{key}Unit", "um"), path)
            for key in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ")
            if key in pixels
        ]
        return (*sizes, sizes[0], sizes[0])[:3] if sizes else (1, 1, 1)
    page, stated = file.pages.first, file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    if "spacing" not in stated and "unit" not in stated:
        return 1, 1, 1  # a printer's resolution says nothing of the slices
    x, y = (1 / count if count else math.inf for count in page.resolution)
    if isinstance(stated.get("spacing"), list):
        return tuple(size * millimetres_in(stated.get("unit", "mm"), path) for size in stated["spacing"][::-1])
    fallback = _RESOLUTION_UNITS.get(page.resolutionunit, 1.0)
    unit = millimetres_in(stated["unit"], path) if "unit" in stated else fallback
    y_unit, z_unit = (millimetres_in(stated[key], path) if key in stated else unit for key in ("yunit", "zunit"))
    return x * unit, y * y_unit, abs(float(stated.get("spacing", 1))) * z_unit


def encode(mask: np.ndarray, scan: Volume, suffix: str, mark: str) -> bytes:
    if scan.is_picture:
        return pictures.encode(mask, suffix, mark=mark)
    x, y, z = np.linalg.norm(scan.grid.file_affine[:3, :3], axis=0).tolist()
    file, pages = io.BytesIO(), scan.grid.to_file(mask).T
    tifffile.imwrite(
        file,
        pages.astype(np.float32) if pages.itemsize > 2 else pages,  # ImageJ has no integers of 32 bits
        imagej=True,
        compression="zlib",
        resolution=(1 / x, 1 / y),
        metadata={"axes": "ZYX", "spacing": z, "unit": "mm"} | ({"prediction": mark} if mark else {}),
    )
    return file.getvalue()
