"""NRRD, MetaImage and GIPL files, and images in memory, through SimpleITK."""

import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK

from autoseg.core.errors import AutosegError
from autoseg.core.units import millimetres_in
from autoseg.core.volume import LPS, Grid, Opened, Volume, checked_grid
from autoseg.io.checksums import verify, verify_if_gzip

sitk: Any = SimpleITK
_HEADER_BYTES = 2**22
_COMPRESSED = re.compile(r"^(encoding: *gz|CompressedData\s*=\s*[t1])", re.MULTILINE | re.IGNORECASE)
_ELSEWHERE = re.compile(r"^(line ?skip:|HeaderSize\s*=)\s*-?[1-9]", re.MULTILINE)
_HEADER_ENDS = {".nrrd": rb"\n\r?\n", ".mha": rb"ElementDataFile\s*=\s*(?i:local) *\r?\n"}
_READERS = {
    "nrrd": "NrrdImageIO",
    "nhdr": "NrrdImageIO",
    "mha": "MetaImageIO",
    "mhd": "MetaImageIO",
    "gipl": "GiplImageIO",
}


@dataclass(frozen=True)
class Header:
    ndim: int
    unit: str = ""  # NRRD's, which ITK neither applies nor writes
    fields: dict[str, str] = field(default_factory=dict)


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        text = file.read(_HEADER_BYTES).decode(errors="replace").replace("\r\n", "\n")
    return re.split(r"\n\n|(?<=ElementDataFile = LOCAL)", text, maxsplit=1)[0]


def companions(path: Path) -> list[Path]:
    """Returns the file in which a detached header keeps its voxels."""
    text = _text_of(path) if path.suffix.lower() in (".nhdr", ".mhd") and path.is_file() else ""
    found = re.search(r"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", text, re.MULTILINE)
    return [file] if found and (file := path.parent / found[1]).is_file() else []


def grid_of(image: Any, what: object, scale: float = 1.0) -> tuple[Grid, int]:
    """The grid and the number of channels of an image, or of a reader that has read a header."""
    ndim, size = image.GetDimension(), image.GetSize()
    parts = image.GetNumberOfComponentsPerPixel() if isinstance(image, sitk.Image) else image.GetNumberOfComponents()
    if ndim > 4 or (ndim == 4 and parts > 1):
        raise AutosegError(f"{what} has more than four axes. Save up to three, with channels on a fourth.")
    spatial, affine = min(ndim, 3), np.eye(4)
    steps = np.reshape(image.GetDirection(), (ndim, ndim)) * image.GetSpacing()
    affine[:spatial, :spatial] = steps[:spatial, :spatial] * scale
    affine[:spatial, 3] = np.multiply(image.GetOrigin()[:spatial], scale)
    channels = size[3] if ndim == 4 else parts
    return checked_grid((*size, 1)[:3], LPS @ affine, channels, what), channels


def values_of(image: Any, grid: Grid) -> np.ndarray:
    """Returns the voxels as (channel, *file axes)."""
    array = sitk.GetArrayFromImage(image)
    array = np.moveaxis(array, -1, 0) if image.GetNumberOfComponentsPerPixel() > 1 else array
    return array.reshape(-1, *grid.file_shape[::-1]).transpose(0, 3, 2, 1)


def open_file(path: Path, *, mask: bool) -> Opened:
    kind = _READERS[path.name.lower().removesuffix(".gz").rpartition(".")[2]]
    text = "" if kind == "GiplImageIO" else _text_of(path)
    # ITK would take a spacing that is none for 1.
    for stated in re.findall(r"^(?:ElementSpacing\s*=|spacings:|space directions:)(.*)$", text, re.MULTILINE):
        steps = [step.split(",") for step in re.findall(r"\((.*?)\)", stated)] or stated.split()
        sizes = np.array([np.linalg.norm(np.array(step, float)) for step in steps])
        if (sizes > 0).sum() < min(len(sizes), 3):
            raise AutosegError(f"{path} has a spacing of {stated.strip()}. Correct its header.")
    unit = found[1] if (found := re.search(r'^(?:space )?units: *(?:"" )?"(.*?)"', text, re.MULTILINE)) else ""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(kind)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    grid, channels = grid_of(reader, path, millimetres_in(unit, path))
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.startswith("Segment")}
    header = Header(min(reader.GetDimension(), 3), unit, fields)

    def read() -> np.ndarray:
        _verify(path, text)
        return values_of(reader.Execute(), grid)

    return Opened(grid, channels, read, header)


def _verify(path: Path, text: str) -> None:
    """Checks the voxels if the header's `text` says that they are compressed, and that they begin where it ends."""
    if not text:
        verify_if_gzip(path)
    elif _COMPRESSED.search(text) and not _ELSEWHERE.search(text):
        if detached := companions(path):
            verify(detached[0])
        elif pattern := _HEADER_ENDS.get(path.suffix.lower()):
            with path.open("rb") as file:
                if end := re.search(pattern, file.read(_HEADER_BYTES)):
                    verify(path, end.end())


def image_of(mask: np.ndarray, scan: Volume) -> Any:
    """A canonical array as an image with the scan's geometry."""
    header = scan.header if isinstance(scan.header, Header) else Header(3)
    ndim, array = header.ndim, scan.grid.to_file(mask).T
    image = sitk.GetImageFromArray(array[0] if ndim == 2 else array)
    affine = LPS @ scan.grid.file_affine / millimetres_in(header.unit, scan.path)
    spacing = np.linalg.norm(affine[:ndim, :ndim], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:ndim, 3].tolist())
    image.SetDirection((affine[:ndim, :ndim] / spacing).ravel().tolist())
    return image


def encode(mask: np.ndarray, scan: Volume, suffix: str, mark: str) -> bytes:
    return encode_with(mask, scan, suffix, {"Prediction": mark} if mark else {})


def encode_with(mask: np.ndarray, scan: Volume, suffix: str, fields: dict[str, str]) -> bytes:
    """Returns a mask's file with those fields in its header."""
    header = scan.header if isinstance(scan.header, Header) else Header(3)
    if suffix.lower() == ".mha":  # MetaImage has no units
        scan = Volume(scan.data, scan.grid, scan.path, header := Header(header.ndim))
    image = image_of(mask, scan)
    for key, text in fields.items():
        image.SetMetaData(key, text)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"mask{suffix.lower()}")
        try:
            sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=2)
        except RuntimeError as error:
            raise AutosegError(f"The mask of {scan.path} cannot be written in {folder}. Free some space.") from error
        content = path.read_bytes()
    units = "\nspace units:" + f' "{header.unit}"' * header.ndim if header.unit else ""
    return content.replace(b"\nspace origin:", f"{units}\nspace origin:".encode(), 1)
