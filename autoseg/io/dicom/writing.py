"""A mask as a DICOM segmentation (SEG) or structure set (RTSTRUCT) that refers to its series."""

import io
import re
import warnings
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
from highdicom.color import CIELabColor
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.sr.coding import Code
from pydicom.tag import Tag

from autoseg.core.colours import colour_of
from autoseg.core.errors import AutosegError
from autoseg.core.volume import LPS, Volume
from autoseg.io.dicom.contours import trace
from autoseg.io.dicom.headers import read_dataset
from autoseg.io.dicom.series import Series
from autoseg.io.faults import is_files_fault
from autoseg.plans.labels import Labels

_PATIENT_AND_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_STUDY_COMPONENT = "1.2.840.10008.3.1.2.3.1"
_SERIES_NUMBER = 9000


def encode(mask: np.ndarray, scan: Volume, labels: Labels, *, contours: bool) -> bytes:
    """Returns the file for a canonical mask. A region is written whole, with the regions inside it."""
    series: Series = scan.header
    slices, file = scan.grid.to_file(mask).T, io.BytesIO()
    warnings.filterwarnings("ignore", module="highdicom")
    try:
        sources = {path: _source(path) for path in series.files}
        if contours:
            dataset = _structure_set(slices, LPS @ scan.grid.file_affine, series, sources, labels)
        else:
            dataset = _segmentation(slices, series, sources, labels)
        dataset.save_as(file, enforce_file_format=True)
    except Exception as error:
        if not is_files_fault(error):
            raise
        raise AutosegError(
            f"The headers in {series.path} cannot be referred to ({error}). Correct them, or use --format nifti."
        ) from error
    return file.getvalue()


def _source(path: Path) -> Any:
    """Reads a header, adding the attributes that may be empty but must be there, which anonymisers remove."""
    dataset = read_dataset(path)
    for tag in [tag for tag in dataset.keys() if tag.is_private]:  # noqa: SIM118  (its elements would be parsed)
        del dataset[tag]
    dataset.decode()
    for keyword in _PATIENT_AND_STUDY:
        setattr(dataset, keyword, dataset.get(keyword) or "")
    dataset.PatientSex = dataset.PatientSex if dataset.PatientSex in ("M", "F", "O") else ""
    if not dataset.get("FrameOfReferenceUID"):
        dataset.FrameOfReferenceUID = uid.generate_uid(entropy_srcs=[dataset.SeriesInstanceUID])
    if not dataset.get("SliceThickness") and "SharedFunctionalGroupsSequence" not in dataset:
        dataset.SliceThickness = 1
    return dataset


def _name(text: str) -> str:
    """Fits a name into DICOM's long string: 64 bytes, and no backslash."""
    return re.sub(r"[\\\x00-\x1f]", " ", text).encode()[:64].decode(errors="ignore")


def _segmentation(slices: np.ndarray, series: Series, sources: dict[Path, Any], labels: Labels) -> Any:
    first = sources[series.files[0]]
    if (count := int(first.get("NumberOfFrames") or 1)) > 1:  # its frames go in their own order
        frames = np.zeros((count, *slices.shape[1:]), slices.dtype)
        frames[[plane.index for plane in series.planes]] = slices
        slices = frames
    if labels.has_regions:
        pixels = np.stack([np.isin(slices, values) for values in labels.targets.values()], axis=-1)
    else:
        numbers = np.zeros(max(labels.values) + 1, np.min_scalar_type(len(labels.targets)))
        numbers[[value for (value,) in labels.targets.values()]] = range(1, len(labels.targets) + 1)
        pixels = numbers[slices]
    algorithm = highdicom.AlgorithmIdentificationSequence("autoseg", _ARTIFICIAL_INTELLIGENCE, version("autoseg"))
    describe = partial(highdicom.seg.SegmentDescription, algorithm_type="AUTOMATIC", algorithm_identification=algorithm)
    segments = [
        describe(index + 1, _name(name), _TISSUE, _TISSUE, display_color=CIELabColor.from_rgb(*colour_of(index)))
        for index, name in enumerate(labels.targets)
    ]
    return highdicom.seg.Segmentation(
        list(sources.values()), pixels, "BINARY", segments, content_label="AUTOSEG", **_identity(_SERIES_NUMBER)
    )


def _identity(series_number: int) -> dict[str, Any]:
    """Returns highdicom's arguments for a new series of one instance, made by autoseg."""
    return {
        **dict.fromkeys(("manufacturer", "manufacturer_model_name", "series_description"), "autoseg"),
        **{f"{level}_instance_uid": uid.generate_uid(None) for level in ("series", "sop")},
        "series_number": series_number,
        "instance_number": 1,
        "software_versions": version("autoseg"),
        "device_serial_number": "0",
        "specific_character_set": "ISO_IR 192",
    }


def _item(**elements: Any) -> Any:
    item = Dataset()
    for keyword, value in elements.items():
        setattr(item, keyword, value)
    return item


def _structure_set(
    slices: np.ndarray, affine: np.ndarray, series: Series, sources: dict[Path, Any], labels: Labels
) -> Any:
    first, now = sources[series.files[0]], datetime.now()

    def image(path: Path, index: int | None = None) -> Any:
        source = sources[path]
        item = _item(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID)
        if index is not None and int(source.get("NumberOfFrames") or 1) > 1:
            item.ReferencedFrameNumber = index + 1
        return item

    def contour(level: int, polygon: np.ndarray) -> Any:
        plane, points = series.planes[level], polygon[:, ::-1] @ affine[:3, :2].T + affine[:3] @ (0, 0, level, 1)
        item = _item(
            ContourImageSequence=[image(plane.path, plane.index)],
            ContourGeometricType="CLOSED_PLANAR",
            NumberOfContourPoints=len(points),
        )
        text = "\\".join(f"{value:.4f}" for value in points.ravel().tolist()).encode()
        text += b" " * (len(text) % 2)
        item[Tag("ContourData")] = RawDataElement(Tag("ContourData"), "DS", len(text), text, 0, True, True)
        return item

    rois, outlines, observations = [], [], []
    for index, (name, values) in enumerate(labels.targets.items()):
        number = index + 1 if labels.has_regions else values[0]
        inside = (np.isin(pixels, values) for pixels in slices)
        contours = [
            contour(level, polygon) for level, pixels in enumerate(inside) if pixels.any() for polygon in trace(pixels)
        ]
        rois.append(_item(ROINumber=number, ROIName=_name(name), ROIGenerationAlgorithm="AUTOMATIC"))
        rois[-1].ReferencedFrameOfReferenceUID = first.FrameOfReferenceUID
        outlines.append(_item(ReferencedROINumber=number, ROIDisplayColor=list(colour_of(index))))
        if contours:
            outlines[-1].ContourSequence = contours
        observations.append(
            _item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter="")
        )
    referenced = _item(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=list(map(image, sources)))
    study = _item(
        ReferencedSOPClassUID=_STUDY_COMPONENT,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[referenced],
    )
    dataset = highdicom.SOPClass(
        study_instance_uid=first.StudyInstanceUID,
        sop_class_uid=uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,  # with explicit VR a contour has 64 kB at most
        **_identity(_SERIES_NUMBER + 1),
    )
    content = _item(
        **{key: str(first.get(key)) for key in (*_PATIENT_AND_STUDY, "FrameOfReferenceUID")},
        OperatorsName="",
        StructureSetLabel="autoseg",
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ReferencedFrameOfReferenceSequence=[
            _item(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=rois,
        ROIContourSequence=outlines,
        RTROIObservationsSequence=observations,
        ApprovalStatus="UNAPPROVED",
    )
    dataset.update(content)
    return dataset
