"""The one place where files become volumes, and masks become files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.limits import COLOUR
from autoseg.core.volume import Grid, Opened, Volume, check_size
from autoseg.io import nifti, pictures
from autoseg.io.dicom.series import Series
from autoseg.io.dicom.tree import files_under, is_dicom, only_series
from autoseg.io.faults import reading

Source = Path | Series  # a path is a file, or the folder of one DICOM series
NIFTI_SUFFIXES = (".nii.gz", ".nii")
SEGMENTS_SUFFIX = ".seg.nrrd"
_MODULES = {
    **dict.fromkeys(NIFTI_SUFFIXES, "nifti"),
    **dict.fromkeys((SEGMENTS_SUFFIX, ".nrrd", ".nhdr", ".mha", ".mhd"), "itk"),
    **dict.fromkeys((".ome.tif", ".ome.tiff", ".tif", ".tiff"), "tiff"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp"), "pictures"),
}
DICOM_SUFFIXES = {"dicom-seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}
SUFFIXES = (*_MODULES, *DICOM_SUFFIXES.values(), ".dcm")
KNOWN_FORMATS = "autoseg reads NIfTI, NRRD, MetaImage, TIFF, PNG, JPEG, BMP and DICOM"
_WHOLE_FILES = {".nhdr": ".nrrd", SEGMENTS_SUFFIX: ".nrrd", ".mhd": ".mha", ".ome.tif": ".tif", ".ome.tiff": ".tiff"}
_BROKEN = (OSError, EOFError, ValueError, LookupError, SyntaxError, RuntimeError, TypeError, AttributeError)


def suffix_of(path: Path) -> str:
    """The image suffix as it is written, or "" for any other file."""
    return next((path.name[-len(s) :] for s in SUFFIXES if path.name.lower().endswith(s)), "")


def stem_of(path: Path) -> str:
    return path.name.removesuffix(suffix_of(path))


def format_of(source: Source) -> str:
    """nifti, itk, tiff, pictures or dicom."""
    if isinstance(source, Series) or source.is_dir():
        return "dicom"
    return _MODULES.get(suffix_of(source).lower(), "dicom")


def _module(name: str) -> Any:
    """SimpleITK and tifffile are imported when first needed."""
    return import_module(f"autoseg.io.{name}")


def list_images(folder: Path) -> list[Path]:
    """The images in a folder, without hidden files such as the `._scan.nii.gz` of macOS."""
    return sorted(p for p in folder.iterdir() if suffix_of(p) and p.name[0] != "." and not p.is_dir())


def path_of(source: Source) -> Path:
    return source.path if isinstance(source, Series) else source


def files_of(source: Source) -> list[Path]:
    """All that a source is read from."""
    if isinstance(source, Series):
        return source.files
    if source.is_dir():
        return list(filter(is_dicom, files_under(source)))
    if suffix_of(source).lower() in (".nhdr", ".mhd") and source.is_file():
        return [source, *_module("itk").data_files(source)]
    sidecar = _module("tiff").sidecar_of(source) if format_of(source) == "tiff" else None
    return [source, sidecar] if sidecar else [source]


def open_source(source: Source, *, mask: bool = False) -> Opened:
    with reading(path_of(source)):
        if isinstance(source, Series):
            return source.open()
        if (name := format_of(source)) != "dicom":
            return _module(name).open_file(source, mask=mask)
        if source.is_file() and not is_dicom(source):
            raise AutosegError(f"{source} is not in a known format: {KNOWN_FORMATS}.")
        return only_series(source).open()


def _read(source: Source, opened: Opened) -> Volume:
    with reading(path := path_of(source)):
        data = opened.read()
    if data.dtype.kind not in "iuf":
        raise AutosegError(f"{path} holds values of type {data.dtype}. Save it as real numbers.")
    return Volume(opened.grid.to_canonical(data), opened.grid, path, opened.header, opened.palette)


def read_scan(sources: Sequence[Source], admit: Callable[[Grid, Path], None] | None = None) -> Volume:
    """One scan from the sources of its channels. `admit` may refuse its grid before any voxel is read."""
    first, *others = opened = [open_source(source) for source in sources]
    for source, other in zip(sources[1:], others, strict=True):
        if not first.grid.matches(other.grid):
            raise AutosegError(
                f"{path_of(source)} is on another grid than {path_of(sources[0]).name}. "
                "Register and resample a scan's channels to one grid."
            )
    check_size((*first.grid.file_shape, sum(each.channels for each in opened)), str(path_of(sources[0])))
    if admit:
        admit(first.grid, path_of(sources[0]))
    volumes = list(map(_read, sources, opened))
    data = np.concatenate([volume.data for volume in volumes]) if others else volumes[0].data
    return replace(volumes[0], data=made_finite(data))


def made_finite(data: np.ndarray) -> np.ndarray:
    """A scan's values, in their own type where that is whole. Single precision that is writable is changed in place."""
    if data.dtype.kind == "f":
        with np.errstate(over="ignore"):
            data = np.require(data, np.float32, "W")
        for channel in data:
            if not (finite := np.isfinite(channel)).all():
                # Missing data is most like what lies outside the body: the lowest value.
                channel[~finite] = channel[finite].min() if finite.any() else 0
    return data


def read_mask(path: Path) -> Volume:
    """A label map of one channel, as whole numbers from 0."""
    volume = _read(path, open_source(path, mask=True))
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
    if low < 0 or high >= 2 * COLOUR:
        raise AutosegError(
            f"{path} holds the label {low if low < 0 else high}. "
            f"Renumber the labels: they run from 0 (background) to {2 * COLOUR - 1:,}."
        )
    return replace(volume, data=data.astype(np.min_scalar_type(high), copy=False))


def mask_suffix(scan: Source, highest_label: int) -> str:
    """The scan's own suffix where its format can hold the labels. Else PNG, TIFF beyond 16 bits, or for DICOM NIfTI."""
    if (name := format_of(scan)) == "dicom":
        return NIFTI_SUFFIXES[0]
    suffix = suffix_of(path_of(scan))
    if name == "pictures" and 2**16 <= highest_label < COLOUR:
        return ".tif"
    lossy = suffix.lower() in (".jpg", ".jpeg") or (suffix.lower() == ".bmp" and highest_label > 255)
    return ".png" if lossy else _WHOLE_FILES.get(suffix.lower(), suffix)


def encode_mask(mask: np.ndarray, scan: Volume, suffix: str) -> bytes:
    """The file of a canonical (z, y, x) mask, on its scan's grid."""
    match _MODULES[suffix.lower()]:
        case "nifti":
            return nifti.encode(mask, scan, suffix)
        case "itk":
            return _module("itk").encode(mask, scan, suffix)
    return pictures.encode(mask, suffix) if scan.is_picture else _module("tiff").encode(mask, scan)
