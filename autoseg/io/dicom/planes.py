"""Where a DICOM file's frames lie in the patient, wherever its maker keeps that."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.volume import check_size

Lookup = Callable[[str], Any]
# What most often tells apart the volumes of a series that visits each position several times.
PHASES = (
    *("EchoTime", "EffectiveEchoTime", "TemporalPositionIdentifier", "TemporalPositionIndex"),
    *("DiffusionBValue", "ImageType", "AcquisitionNumber", "TriggerTime"),
)
_SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "ImagePlanePixelSpacing")
_FRAME_TIMES = (0x00181063, 0x00181065)
_IMAGES_IN_MOSAIC = 0x0019100A
_CENTIMETRES = 3  # ultrasound's code for the unit


class Plane(NamedTuple):
    """One slice. Positions are LPS millimetres; `across` and `down` are the steps to the next column and row."""

    path: Path
    uid: str
    frame: int
    position: tuple[float, ...]
    across: tuple[float, ...]
    down: tuple[float, ...]
    size: tuple[int, ...]  # columns, rows
    thickness: float | None
    phase: tuple[str, ...]
    number: int  # the file's instance number
    placed: bool = True  # if not, the position and the directions are made up
    tile: tuple[int, ...] = ()  # in a mosaic: its first column and row

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.across, self.down)
        return normal / np.linalg.norm(normal) if normal.any() else np.array([0, 0, 1.0])

    def affine(self, step: np.ndarray) -> np.ndarray:
        """Returns the matrix from (column, row, slice) to LPS."""
        return np.vstack([np.column_stack([self.across, self.down, step, self.position]), (0, 0, 0, 1)])


def frame_lookups(dataset: Any) -> Iterator[Lookup]:
    """Yields each frame's lookup of attributes: in its functional groups, the shared ones, and then the file."""
    per_frame, shared = (dataset.get(f"{kind}FunctionalGroupsSequence") or [] for kind in ("PerFrame", "Shared"))

    def items_in(holders: Any) -> list[Any]:
        groups = (holder[tag] for holder in holders for tag in holder.keys() if not tag.is_private)  # noqa: SIM118
        return [group.value[0] for group in groups if group.VR == "SQ" and group.value]

    def lookup(items: list[Any]) -> Lookup:
        return lambda keyword: next((v for item in items if (v := item.get(keyword)) not in (None, "")), None)

    common = [*items_in(shared), dataset, *(dataset.get("DetectorInformationSequence") or [])[:1]]  # nuclear medicine's
    for index in range(frame_count(dataset)):
        yield lookup([*items_in(per_frame[index : index + 1]), *common])


def frame_count(dataset: Any) -> int:
    return max(int(number(dataset.get("NumberOfFrames"), 1)), 1)


def numbers(value: Any, count: int = 0) -> list[float] | None:
    """Returns an attribute's numbers, unless it is absent, is not numbers, or has other than `count`."""
    try:
        values = [float(item) for item in ([value] if isinstance(value, str | int | float) else value or ())]
    except (ValueError, TypeError):
        return None
    return values if values and len(values) == (count or len(values)) else None


def number(value: Any, default: float = 0) -> float:
    return (numbers(value) or [default])[0]


def planes_of(dataset: Any, path: Path) -> tuple[Plane, ...]:
    """Returns a plane for each frame, or for each tile of a mosaic."""
    size = int(number(dataset.get("Columns"))), int(number(dataset.get("Rows")))
    check_size((*size, frame_count(dataset)), str(path))
    uid, instance = str(dataset.get("SOPInstanceUID") or ""), int(number(dataset.get("InstanceNumber")))
    planes = []
    for index, value in enumerate(frame_lookups(dataset)):
        directions = numbers(value("ImageOrientationPatient") or value("ImageOrientation"), 6)
        row, column = np.reshape(directions if directions and any(directions) else np.eye(3)[:2], (2, 3))
        between = number(value("SpacingBetweenSlices")) or number(value("SliceThickness"))
        position = numbers(value("ImagePositionPatient") or value("ImagePosition"), 3)
        if not position and directions and (location := numbers(value("SliceLocation"), 1)):
            axis = np.cross(row, column)
            position = (axis * np.sign(axis[np.abs(axis).argmax()]) * location).tolist()
        spacing, offset = _spacing(value), _offset(dataset, index, between)
        placed = bool(position and directions and any(directions) and spacing) and offset is not None
        if not placed:
            row, column, position, offset = *np.eye(3)[:2], [0.0, 0.0, 0.0], index * (abs(between) or 1)
        plane = Plane(
            path=path,
            uid=uid,
            frame=index,
            position=tuple((np.cross(row, column) * offset + position).tolist() if offset else position or ()),
            across=tuple((row * (spacing or (1, 1))[1]).tolist()),
            down=tuple((column * (spacing or (1, 1))[0]).tolist()),
            size=size,
            thickness=abs(between) or None,
            phase=tuple(str(value(keyword)) for keyword in PHASES),
            number=instance,
            placed=placed,
        )
        planes += _tiles(dataset, plane) if "MOSAIC" in (dataset.get("ImageType") or ()) else [plane]
    return tuple(planes)


def _spacing(value: Lookup) -> list[float] | None:
    """Returns the distance between rows, and between columns."""
    stated = (numbers(value(keyword), 2) for keyword in _SPACINGS)
    if spacing := next(
        (spacing for spacing in stated if spacing and (all(spacing) or value("ImagePositionPatient"))), None
    ):
        return spacing  # a radiograph may say 0 for unknown. In a slice that is a fault, which its grid will name.
    for region in value("SequenceOfUltrasoundRegions") or ():
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _CENTIMETRES:
            return [10 * abs(number(region.get(f"PhysicalDelta{axis}"))) or 1 for axis in "YX"]
    return None


def _offset(dataset: Any, index: int, between: float) -> float | None:
    """Returns how far a frame lies along the normal from the position that it shares with others, if that is known."""
    if not index or dataset.get("PerFrameFunctionalGroupsSequence"):
        return 0
    for keyword in ("GridFrameOffsetVector", "SliceLocationVector"):
        if offsets := numbers(dataset.get(keyword), frame_count(dataset)):
            return offsets[index] - offsets[0]
    if slices := numbers(dataset.get("SliceVector"), frame_count(dataset)):
        return (slices[index] - slices[0]) * between or (None if slices[index] != slices[0] else 0)
    if any(pointer in _FRAME_TIMES for pointer in np.ravel(dataset.get("FrameIncrementPointer", []))):
        return 0
    return index * between if between and "DetectorVector" not in dataset else None


def _mosaic_layout(dataset: Any, normal: np.ndarray) -> tuple[int, np.ndarray]:
    """Returns the number of slices and their direction, from whichever private header an anonymiser has left."""
    with warnings.catch_warnings(action="ignore"):
        from nibabel.nicom import csareader
    with suppress(csareader.CSAError):
        if (header := csareader.get_csa_header(dataset)) and csareader.is_mosaic(header):
            stated = csareader.get_slice_normal(header)
            return csareader.get_n_mosaic(header), -normal if stated is not None and stated @ normal < 0 else normal
    protocol = b"".join(element.value for element in dataset.group_dataset(0x29) if isinstance(element.value, bytes))
    if found := re.search(rb"sSliceArray\.lSize\s*=\s*(\d+)", protocol):
        # Slices are numbered towards the left, the back or the head, unless the protocol reverses that.
        axis = int(np.abs(normal).argmax())
        is_reversed = b"sSliceArray.ucImageNumb" + (b"Sag", b"Cor", b"Tra")[axis] in protocol
        return int(found[1]), normal * np.sign(normal[axis]) * (-1 if is_reversed else 1)
    value = dataset[_IMAGES_IN_MOSAIC].value if _IMAGES_IN_MOSAIC in dataset else None
    return int.from_bytes(value[:2], "little") if isinstance(value, bytes) else int(number(value)), normal


def _tiles(dataset: Any, mosaic: Plane) -> list[Plane]:
    """Returns the slices of a Siemens mosaic, whose stated position is the corner of the whole picture."""
    count, direction = _mosaic_layout(dataset, mosaic.normal)
    side = math.ceil(math.sqrt(count))
    if not (count and mosaic.thickness) or any(length % side for length in mosaic.size):
        raise AutosegError(
            f"{mosaic.path} is a mosaic that does not say how many slices it holds, or how far apart. "
            "Export it with its private tags."
        )
    columns, rows = (length // side for length in mosaic.size)
    corner = mosaic.affine(np.zeros(3))[:3] @ ((mosaic.size[0] - columns) / 2, (mosaic.size[1] - rows) / 2, 0, 1)
    step = direction * mosaic.thickness
    return [
        mosaic._replace(
            position=tuple((corner + index * step).tolist()),
            size=(columns, rows),
            tile=(index % side * columns, index // side * rows),
        )
        for index in range(count)
    ]
