"""The one place where files become volumes, and masks become files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.limits import COLOUR
from autoseg.core.volume import Grid, Opened, Volume, check_size
from autoseg.io.dicom.series import Series
from autoseg.io.dicom.tree import files_under, is_dicom, only_series
from autoseg.io.faults import reading

Source = Path | Series  # a path is a file, or the folder of one DICOM series
NIFTI_SUFFIXES = (".nii.gz", ".nii")
SEGMENTS_SUFFIX = ".seg.nrrd"


class Format(NamedTuple):
    """A row of the table of formats. docs/adding-data.md says what its module must have."""

    module: str  # in autoseg.io, and imported when first needed
    title: str
    suffixes: tuple[str, ...]
    mask_suffixes: Mapping[str, str] = {}  # where a scan's mask does not get the scan's own suffix


FORMATS = (
    Format("nifti", "NIfTI", NIFTI_SUFFIXES),
    Format("itk", "NRRD", (SEGMENTS_SUFFIX, ".nrrd", ".nhdr"), {SEGMENTS_SUFFIX: ".nrrd", ".nhdr": ".nrrd"}),
    Format("itk", "MetaImage", (".mha", ".mhd"), {".mhd": ".mha"}),
    Format("tiff", "TIFF", (".ome.tif", ".ome.tiff", ".tif", ".tiff"), {".ome.tif": ".tif", ".ome.tiff": ".tiff"}),
    Format("pictures", "PNG, JPEG, BMP", (".png", ".jpg", ".jpeg", ".bmp"), {".jpg": ".png", ".jpeg": ".png"}),
)
_BY_SUFFIX = {suffix: row for row in FORMATS for suffix in row.suffixes}
DICOM_SUFFIXES = {"dicom-seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}
SUFFIXES = sorted((*_BY_SUFFIX, *DICOM_SUFFIXES.values(), ".dcm"), key=len, reverse=True)
KNOWN_FORMATS = f"autoseg reads {', '.join(row.title for row in FORMATS)} and DICOM"


def suffix_of(path: Path) -> str:
    """The image suffix as it is written, or "" for any other file."""
    return next((path.name[-len(s) :] for s in SUFFIXES if path.name.lower().endswith(s)), "")


def stem_of(path: Path) -> str:
    return path.name.removesuffix(suffix_of(path))


def format_of(source: Source) -> str:
    """Returns the format's module, or "dicom", which is known by its content and so has no row."""
    row = None if isinstance(source, Series) or source.is_dir() else _BY_SUFFIX.get(suffix_of(source).lower())
    return row.module if row else "dicom"


def _module(suffix: str) -> Any:
    return import_module(f"autoseg.io.{_BY_SUFFIX[suffix.lower()].module}")


def list_images(folder: Path) -> list[Path]:
    """The images in a folder, without hidden files such as the `._scan.nii.gz` of macOS."""
    return sorted(p for p in folder.iterdir() if suffix_of(p) and p.name[0] != "." and not p.is_dir())


def path_of(source: Source) -> Path:
    return source.path if isinstance(source, Series) else source


def files_of(source: Source) -> list[Path]:
    """Returns every file that a source is read from."""
    if isinstance(source, Series):
        return source.files
    if source.is_dir():
        return list(filter(is_dicom, files_under(source)))
    companions = format_of(source) != "dicom" and getattr(_module(suffix_of(source)), "companions", None)
    return [source, *companions(source)] if companions else [source]


def open_source(source: Source, *, mask: bool = False) -> Opened:
    with reading(path_of(source)):
        if isinstance(source, Series):
            return source.open()
        if format_of(source) != "dicom":
            return _module(suffix_of(source)).open_file(source, mask=mask)
        if source.is_file() and not is_dicom(source):
            raise AutosegError(f"{source} is not in a known format: {KNOWN_FORMATS}.")
        return only_series(source).open()


def open_grid(path: Path) -> Volume:
    """Returns a volume without voxels, for placing labels on a file's grid."""
    opened = open_source(path, mask=True)
    return Volume(np.empty(0), opened.grid, path, opened.header)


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
    check_size((*first.grid.file_shape, sum(file.channels for file in opened)), str(path_of(sources[0])))
    if admit:
        admit(first.grid, path_of(sources[0]))
    volumes = list(map(_read, sources, opened))
    data = np.concatenate([volume.data for volume in volumes]) if others else volumes[0].data
    return replace(volumes[0], data=made_finite(data))


def made_finite(data: np.ndarray) -> np.ndarray:
    """Replaces NaN and infinity, in place if the array is writable float32. Integers are returned as they are."""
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
    """Returns the scan's suffix if its format can hold the labels, and else that of the nearest one that can."""
    if (name := format_of(scan)) == "dicom":
        return NIFTI_SUFFIXES[0]
    suffix = suffix_of(path_of(scan))
    if name == "pictures" and 2**16 <= highest_label < COLOUR:
        return ".tif"
    if suffix.lower() == ".bmp" and highest_label > 255:
        return ".png"
    return _BY_SUFFIX[suffix.lower()].mask_suffixes.get(suffix.lower(), suffix)


def encode_mask(mask: np.ndarray, scan: Volume, suffix: str) -> bytes:
    """Returns the file's content for a canonical (z, y, x) mask, on its scan's grid."""
    return _module(suffix).encode(mask, scan=scan, suffix=suffix)
