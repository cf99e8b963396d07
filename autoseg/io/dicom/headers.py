"""What the header of one DICOM file says of it and of its frames. pydicom is imported when first needed."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from autoseg.core.volume import check_size

LABEL_MODALITIES = ("SEG", "RTSTRUCT")
# What tells apart the volumes of a series that visits each position several times.
_PHASES = (
    *("EchoTime", "EffectiveEchoTime", "TemporalPositionIdentifier", "TemporalPositionIndex"),
    *("DiffusionBValue", "ImageType", "AcquisitionNumber", "TriggerTime"),
)


@dataclass(frozen=True, slots=True)
class Plane:
    """One frame. Positions are LPS millimetres; `across` and `down` are the steps to the next column and row."""

    path: Path
    uid: str
    index: int
    position: tuple[float, ...]
    across: tuple[float, ...]
    down: tuple[float, ...]
    size: tuple[int, int]  # columns, rows
    thickness: float | None
    slope: float
    intercept: float
    phase: tuple[str, ...]

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.across, self.down)
        return normal / np.linalg.norm(normal) if normal.any() else np.array([0, 0, 1.0])

    def affine(self, step: np.ndarray) -> np.ndarray:
        """(column, row, slice) to LPS."""
        return np.vstack([np.column_stack([self.across, self.down, step, self.position]), (0, 0, 0, 1)])


@dataclass(frozen=True, slots=True)
class Instance:
    """One file. `unfit` says why it is no part of a volume, if it is none."""

    path: Path
    uid: str
    series: str
    modality: str
    patient: str
    frame_of_reference: str
    planes: tuple[Plane, ...]
    unfit: str
    refers_to: tuple[str, ...]  # the series that a file of labels was drawn on


def read_dataset(path: Path, *, pixels: bool = False) -> Any:
    import pydicom

    # Scanners and anonymisers break the standard in many harmless ways, and pydicom remarks on each.
    warnings.filterwarnings("ignore", module="pydicom")
    dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return dataset


def frame_of(dataset: Any, index: int) -> Callable[[str], Any]:
    """Returns a lookup of a frame's attributes: in its functional groups, the shared ones, and then the file."""
    per_frame, shared = (dataset.get(f"{kind}FunctionalGroupsSequence") or [] for kind in ("PerFrame", "Shared"))
    holders = (*shared, *per_frame[index : index + 1])
    items = [group.value[0] for holder in holders for group in holder if group.VR == "SQ" and group.value]
    values = {element.keyword: element.value for item in items for element in item if not element.is_empty}
    return lambda keyword: values.get(keyword, dataset.get(keyword))


def planes_of(dataset: Any, path: Path) -> tuple[Plane, ...]:
    """Returns a plane for each frame, or none if any frame lacks its place in the patient."""
    count, planes = int(dataset.get("NumberOfFrames") or 1), []
    check_size((int(dataset.Columns or 0), int(dataset.Rows or 0), count), str(path))
    stacked = not dataset.get("PerFrameFunctionalGroupsSequence")
    for index in range(count):
        value = frame_of(dataset, index)
        position, orientation, spacing = map(value, ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"))
        thickness = float(value("SpacingBetweenSlices") or value("SliceThickness") or 0)
        if not (position and orientation and spacing) or (stacked and index and not thickness):
            return ()
        row, column = np.array(orientation, float).reshape(2, 3)
        spacing = np.array(spacing, float).reshape(2)
        offset = np.cross(row, column) * index * thickness if stacked and index else 0
        planes.append(
            Plane(
                path=path,
                uid=str(dataset.get("SOPInstanceUID", "")),
                index=index,
                position=tuple((np.array(position, float) + offset).tolist()),
                across=tuple((row * float(spacing[1])).tolist()),
                down=tuple((column * float(spacing[0])).tolist()),
                size=(int(dataset.Columns or 0), int(dataset.Rows or 0)),
                thickness=abs(thickness) or None,
                slope=float(value("RescaleSlope") or 1),
                intercept=float(value("RescaleIntercept") or 0),
                phase=tuple(str(value(keyword)) for keyword in _PHASES),
            )
        )
    return tuple(planes)


def read_instance(path: Path) -> Instance | None:
    """Reads a file's header. Returns None for a DICOMDIR, which only lists the others."""
    dataset = read_dataset(path)
    if "DirectoryRecordSequence" in dataset:
        return None
    if not dataset.get("SeriesInstanceUID"):
        raise ValueError("it names no series")
    modality, unfit = str(dataset.get("Modality") or "OT"), ""
    planes: tuple[Plane, ...] = ()
    if modality in (*LABEL_MODALITIES, "RTDOSE") or "Rows" not in dataset:
        if modality in ("CT", "MR", "PT") and "Image" in getattr(dataset.get("SOPClassUID"), "name", ""):
            raise ValueError("it ends before its image")
        unfit = "it is no scan"
    elif {"LOCALIZER", "SCOUT"} & set(np.atleast_1d(dataset.get("ImageType") or []).tolist()):
        unfit = "it is a scout"
    elif dataset.get("SamplesPerPixel", 1) != 1:
        unfit = "it is in colour"
    elif not (planes := planes_of(dataset, path)):
        unfit = "it has no position in the patient"
    return Instance(
        path=path,
        uid=str(dataset.get("SOPInstanceUID", "")),
        series=str(dataset.SeriesInstanceUID),
        modality=modality,
        patient=str(dataset.get("PatientID") or "").strip(),
        frame_of_reference=next(iter(frames_of_reference(dataset)), ""),
        planes=planes,
        unfit=unfit,
        refers_to=_referenced_series(dataset) if modality in LABEL_MODALITIES else (),
    )


def frames_of_reference(dataset: Any) -> list[str]:
    holders = (*dataset.get("ReferencedFrameOfReferenceSequence", ()), dataset)
    return [str(uid) for holder in holders if (uid := holder.get("FrameOfReferenceUID"))]


def referenced_images(path: Path) -> list[str]:
    """Returns the UIDs of the images that a file of labels names, as often as it names them."""
    return [
        str(element.value) for element in read_dataset(path).iterall() if element.keyword == "ReferencedSOPInstanceUID"
    ]


def _referenced_series(dataset: Any) -> tuple[str, ...]:
    items = [
        series
        for frame in dataset.get("ReferencedFrameOfReferenceSequence", ())
        for study in frame.get("RTReferencedStudySequence", ())
        for series in study.get("RTReferencedSeriesSequence", ())
    ] or dataset.get("ReferencedSeriesSequence", ())
    return tuple(str(uid) for item in items if (uid := item.get("SeriesInstanceUID")))
