"""The one place where files become volumes, and masks become files."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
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
from autoseg.io.marks import mark_for, mask_digest
from autoseg.io.placement import check_overlap, place_channel


@dataclass(frozen=True)
class OrganFile:
    """A binary mask of one organ, among a case's files of labels."""

    path: Path
    name: str


Source = Path | Series | OrganFile  # a path is a file, or the folder of one DICOM series
LabelFile = Path | OrganFile
NIFTI_SUFFIXES = (".nii.gz", ".nii")
SEGMENTS_SUFFIX = ".seg.nrrd"
_NEURO_SUFFIXES = (".hdr", ".hdr.gz", ".mgh", ".mgz", ".mgh.gz", ".mnc", ".mnc.gz", ".nii.bz2")
# Files that may hold a scan in a format that is not read. They are never passed over in silence.
_LOOKALIKES = re.compile(
    r"\.(img|z?raw|vt[ki]|par|rec|head|brik|mrc|mif|am|v|ecat|aim|isq|fdf|vol|xraw|nia|h5|hdf5|np[yz]|b2nd|mat|svs|ndpi"
    r"|czi|nd2|lsm|lif|ims|gif|webp|jp2|j2k|p[bgpn]m|heic|zip|7z|rar|tar|tgz|gz|bz2|xz|zst)$",
    re.IGNORECASE,
)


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
    Format("neuro", "Analyze, MGH, MINC", _NEURO_SUFFIXES, dict.fromkeys(_NEURO_SUFFIXES, ".nii.gz")),
    Format("itk", "GIPL", (".gipl", ".gipl.gz"), dict.fromkeys((".gipl", ".gipl.gz"), ".nii.gz")),
)
_BY_SUFFIX = {suffix: row for row in FORMATS for suffix in row.suffixes}
DICOM_SUFFIXES = {"dicom-seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}
_SUFFIX = re.compile(f"({'|'.join(map(re.escape, (*_BY_SUFFIX, *DICOM_SUFFIXES.values(), '.dcm')))})$", re.IGNORECASE)
KNOWN_FORMATS = f"autoseg reads {', '.join(row.title for row in FORMATS)} and DICOM"


def suffix_of(path: Path) -> str:
    """The image suffix as it is written, or "" for any other file."""
    return found[0] if (found := _SUFFIX.search(path.name)) else ""


def stem_of(path: Path) -> str:
    return path.name.removesuffix(suffix_of(path))


def format_of(source: Source) -> str:
    """Returns the format's module, or "dicom", which is known by its content and so has no row."""
    row = None if isinstance(source, Series) else _BY_SUFFIX.get(suffix_of(path_of(source)).lower())
    return row.module if row and not path_of(source).is_dir() else "dicom"


def is_read_only(path: Path) -> bool:
    """Whether the file's format is one whose masks are NIfTI."""
    row = _BY_SUFFIX.get(suffix := suffix_of(path).lower())
    return bool(row and row.mask_suffixes.get(suffix) in NIFTI_SUFFIXES)


def _module(suffix: str) -> Any:
    return import_module(f"autoseg.io.{_BY_SUFFIX[suffix.lower()].module}")


def list_images(folder: Path, *, dicom: bool = True) -> list[Path]:
    """Returns a folder's images, without hidden files such as macOS's `._scan.nii.gz`, and with `.dcm` if `dicom`.

    An Analyze or MGH file beside a file of its name is the original of that, and is left out.
    """
    names = (name for name in os.listdir(folder) if name[0] != "." and (dicom or name[-4:].lower() != ".dcm"))
    paths = sorted(path for name in names if _SUFFIX.search(name) and not (path := folder / name).is_dir())
    converted = {stem_of(path) for path in paths if not is_read_only(path)}
    return [path for path in paths if not (is_read_only(path) and stem_of(path) in converted)]


def path_of(source: Source) -> Path:
    return source if isinstance(source, Path) else source.path


def files_of(source: Source) -> list[Path]:
    """Returns every file that a source is read from."""
    if isinstance(source, Series):
        return source.files
    if (source := path_of(source)).is_dir():
        return list(filter(is_dicom, files_under(source)))
    companions = format_of(source) != "dicom" and getattr(_module(suffix_of(source)), "companions", None)
    return [source, *companions(source)] if companions else [source]


def open_source(source: Source, *, mask: bool = False) -> Opened:
    with reading(path_of(source)):
        if isinstance(source, Series):
            return source.open()
        if format_of(source := path_of(source)) != "dicom":
            return _module(suffix_of(source)).open_file(source, mask=mask)
        if source.is_file() and not is_dicom(source):
            raise AutosegError(f"{source} is not in a known format: {KNOWN_FORMATS}.")
        return only_series(source).open()


def open_grid(source: Source) -> Volume:
    """Returns a volume without voxels, for placing labels on a file's grid."""
    opened = open_source(source, mask=True)
    return Volume(np.empty(0), opened.grid, path_of(source), opened.header)


def passed_over(root: Path, used: Collection[Path], *, dicom: bool = True) -> list[Path]:
    """Returns the files under a folder that look like scans or labels and are not `used`. `dicom` counts those too."""

    def by_name(name: str) -> bool:
        return bool(_LOOKALIKES.search(name) or (_SUFFIX.search(name) and not name.lower().endswith(".dcm")))

    paths = (path for path in files_under(root, bool if dicom else by_name) if path not in used)
    return [
        path for path in paths if "__MACOSX" not in path.parts and (dicom if is_dicom(path) else by_name(path.name))
    ]


def _read(source: Source, opened: Opened) -> Volume:
    with reading(path := path_of(source)):
        data = opened.read()
    if data.dtype.kind not in "iuf":
        raise AutosegError(f"{path} holds values of type {data.dtype}. Save it as real numbers.")
    return Volume(opened.grid.to_canonical(data), opened.grid, path, opened.header, opened.palette)


def read_scan(sources: Sequence[Source], admit: Callable[[Grid, Path], None] | None = None) -> Volume:
    """Reads a scan's channels onto the first one's grid, which `admit` may refuse before any voxel is read."""
    first, *others = opened = [open_source(source) for source in sources]
    for source, other in zip(sources[1:], others, strict=True):
        if not first.grid.matches(other.grid):
            check_overlap(other, path_of(source), first, path_of(sources[0]))
    check_size((*first.grid.file_shape, sum(file.channels for file in opened)), str(path_of(sources[0])))
    if admit:
        admit(first.grid, path_of(sources[0]))
    volumes = list(map(_read, sources, opened))
    data = np.concatenate([_on_grid(volume, first.grid) for volume in volumes]) if others else volumes[0].data
    return replace(volumes[0], data=made_finite(data))


def _on_grid(channel: Volume, grid: Grid) -> np.ndarray:
    return channel.data if grid.matches(channel.grid) else place_channel(made_finite(channel.data), channel.grid, grid)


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
    return whole_numbers(_read(path, open_source(path, mask=True)))


def whole_numbers(volume: Volume) -> Volume:
    """Returns a label map in the smallest type that holds it, or refuses what is none."""
    data, path = volume.data, volume.path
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


def encode_mask(mask: np.ndarray, scan: Volume, suffix: str, *, is_prediction: bool = True) -> bytes:
    """Returns the file's content for a canonical (z, y, x) mask, on its scan's grid. A prediction is marked as one."""
    mark = mark_for(mask_digest(mask)) if is_prediction else ""
    return _module(suffix).encode(mask, scan=scan, suffix=suffix, mark=mark)
