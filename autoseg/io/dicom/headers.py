"""What the header of one DICOM file says of it. pydicom is imported when first needed."""

import hashlib
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest
from autoseg.io.dicom.planes import Plane, frame_count, planes_of

LABEL_MODALITIES = ("SEG", "RTSTRUCT")
MAKER = "autoseg"
_NOBODY = ("", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none")  # what anonymisers give everyone
_PHOTOGRAPHS = ("XC", "OP", "ES", "GM", "DMS", "OT")  # in other modalities, colour is an overlay or a tint


class Instance(NamedTuple):
    """One file. `unfit` says why it is no part of a volume, if it is none."""

    path: Path
    uid: str
    series: str  # empty where an anonymiser has removed it
    series_number: str
    description: str
    modality: str
    patient: str  # a digest of the ID, or empty
    frame_of_reference: str
    planes: tuple[Plane, ...]
    unfit: str
    channels: int
    is_colour: bool
    refers_to: tuple[str, ...]  # the series that a file of labels was drawn on
    is_prediction: bool  # whether it is a file of labels just as autoseg wrote it


def read_dataset(path: Path, *, pixels: bool = False) -> Any:
    import pydicom

    # Scanners and anonymisers break the standard in many harmless ways, and pydicom remarks on each.
    warnings.filterwarnings("ignore", module="pydicom")
    dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_big_endian = dataset.original_encoding[1] is False
        syntax = pydicom.uid.ExplicitVRBigEndian if is_big_endian else pydicom.uid.ImplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def read_instance(path: Path) -> Instance | None:
    """Reads a file's header. Returns None for a DICOMDIR, which only lists the others."""
    dataset = read_dataset(path)
    if "DirectoryRecordSequence" in dataset:
        return None
    modality, patient = str(dataset.get("Modality") or "OT"), str(dataset.get("PatientID") or "").strip()
    unfit, is_labels = _unfit(dataset, modality, path), modality in LABEL_MODALITIES
    is_colour = (dataset.get("SamplesPerPixel") or 1) != 1 or dataset.get(
        "PhotometricInterpretation"
    ) == "PALETTE COLOR"
    return Instance(
        path=path,
        uid=str(dataset.get("SOPInstanceUID") or ""),
        series=str(dataset.get("SeriesInstanceUID") or ""),
        series_number=str(dataset.get("SeriesNumber") or ""),
        description=str(dataset.get("SeriesDescription") or ""),
        modality=modality,
        patient="" if patient.lower() in _NOBODY else digest(ascii(patient)),
        frame_of_reference=next(iter(frames_of_reference(dataset)), ""),
        planes=() if unfit else planes_of(dataset, path),
        unfit=unfit,
        channels=3 if is_colour and modality in _PHOTOGRAPHS else 1,
        is_colour=is_colour,
        refers_to=referenced_series(dataset) if is_labels else (),
        is_prediction=is_labels and dataset.get("Manufacturer") == MAKER and _is_unedited(path),
    )


def _unfit(dataset: Any, modality: str, path: Path) -> str:
    """Returns why the file is no slice of a scan, if it is none. An image without its pixels is an error."""
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    if modality in (*LABEL_MODALITIES, "RTDOSE"):
        return "it is no scan"
    if "Rows" not in dataset or "SpectroscopyData" in dataset:
        if not path.stat().st_size:
            raise ValueError("it has no bytes")
        if not kind and modality == "OT":
            raise AutosegError(f"{path} does not say what it holds: it is not DICOM, or not all of it. Remove it.")
        if "Image" in getattr(kind, "name", ""):
            raise AutosegError(f"{path} holds no image: it was copied in part, or exported without. Export it again.")
        return "it is no scan"
    if {"LOCALIZER", "SCOUT"} & set(types := list(dataset.get("ImageType") or [])):
        return "it is a scout"
    if "TotalPixelMatrixRows" in dataset:
        return "it is a tiled slide. Export its regions as pictures"
    if 0x00651051 in dataset and str(dataset.get("Manufacturer")).startswith("UIH") and frame_count(dataset) == 1:
        return "it is a grid of United Imaging's slices. Convert it with dcm2niix"
    return "it is a screenshot" if {"SCREEN SAVE", "DOSE_INFO"} & set(types) else ""


def content_stamp(dataset: Any) -> str:
    """Returns a digest of a SEG's pixels or an RTSTRUCT's contours, which autoseg writes beside its version."""
    content = hashlib.sha256(dataset.get("PixelData", b"").rstrip(b"\0"))
    for outline in dataset.get("ROIContourSequence", ()):
        content.update(str(outline.ReferencedROINumber).encode())
        for contour in outline.get("ContourSequence", ()):
            content.update(contour_points(contour).round(3).tobytes())
    return f"mask {content.hexdigest()[:20]}"


def contour_points(contour: Any) -> np.ndarray:
    """Parses the points itself, since pydicom makes an object of each number, which takes most of the time."""
    raw = contour.get_item("ContourData").value
    return np.array(raw.strip(b" \0").split(b"\\") if isinstance(raw, bytes) else raw, float).reshape(-1, 3)


def _is_unedited(path: Path) -> bool:
    """Another program that saves the file names itself as its maker. The stamp tells of a change made in place."""
    dataset = read_dataset(path, pixels=True)
    versions = str(dataset.get("SoftwareVersions"))
    return dataset.get("ApprovalStatus") != "APPROVED" and (
        "mask " not in versions or content_stamp(dataset) in versions
    )


def attributes_of(path: Path) -> list[dict[Hashable, str]]:
    """Returns every attribute of each frame, private and nested ones included, as text by its place in the header."""
    from pydicom.dataelem import RawDataElement

    def flattened(item: Any, place: tuple[int, ...]) -> Iterator[tuple[Hashable, str]]:
        for tag in [tag for tag in item.keys() if tag != 0x52009230]:  # noqa: SIM118  (its elements would be parsed)
            raw = item.get_item(tag)
            is_opaque = tag.is_private and isinstance(raw, RawDataElement) and raw.VR != "SQ"
            if not is_opaque and (raw := item[tag]).VR == "SQ":
                for inner in raw.value[:1]:
                    yield from flattened(inner, (*place, tag))
            else:
                yield (*place, tag), str(raw.value)[:200]

    dataset = read_dataset(path)
    common = {**dict(flattened(dataset, ())), "folder": str(path.parent)}
    frames = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    return [common | dict(flattened(frame, (0,))) for frame in frames] or [common] * frame_count(dataset)


def frames_of_reference(dataset: Any) -> list[str]:
    holders = (*dataset.get("ReferencedFrameOfReferenceSequence", ()), dataset)
    return [str(uid) for holder in holders if (uid := holder.get("FrameOfReferenceUID"))]


def referenced_images(path: Path) -> list[str]:
    """Returns the UIDs of the images that a file of labels names, as often as it names them."""

    def within(item: Any) -> Iterator[str]:
        if uid := item.get("ReferencedSOPInstanceUID"):
            yield str(uid)
        for element in (item[tag] for tag in item.keys() if not tag.is_private and tag != 0x30060050):  # noqa: SIM118
            for inner in element.value if element.VR == "SQ" else ():
                yield from within(inner)

    return list(within(read_dataset(path)))


def referenced_series(dataset: Any) -> tuple[str, ...]:
    items = [
        series
        for frame in dataset.get("ReferencedFrameOfReferenceSequence", ())
        for study in frame.get("RTReferencedStudySequence", ())
        for series in study.get("RTReferencedSeriesSequence", ())
    ] or dataset.get("ReferencedSeriesSequence", ())
    return tuple(str(uid) for item in items if (uid := item.get("SeriesInstanceUID")))
