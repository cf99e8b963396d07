"""A mask as a DICOM segmentation (SEG) or structure set (RTSTRUCT) that refers to its series."""

import io
import logging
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
from pydicom.dataset import FileMetaDataset
from pydicom.sr.coding import Code
from pydicom.tag import Tag
from pydicom.valuerep import format_number_as_ds

from autoseg.core.colours import colour_of
from autoseg.core.errors import AutosegError
from autoseg.core.volume import Volume
from autoseg.io.dicom.contours import trace
from autoseg.io.dicom.headers import MAKER, content_stamp, read_dataset
from autoseg.io.dicom.planes import Plane, frame_count
from autoseg.io.dicom.series import Series
from autoseg.io.faults import is_files_fault
from autoseg.plans.labels import Labels

_PATIENT_AND_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_IF_STATED = (
    *("IssuerOfPatientID", "PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
    *("StudyDescription", "PatientAge", "PatientSize", "PatientWeight", "PatientOrientation"),
    *("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod"),
)
_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_STUDY_COMPONENT = "1.2.840.10008.3.1.2.3.1"
_SERIES_NUMBER = 9000
logging.getLogger("highdicom").addHandler(logging.NullHandler())  # it remarks on every empty mask


def encode(mask: np.ndarray, scan: Volume, labels: Labels, *, contours: bool, is_prediction: bool = True) -> bytes:
    """Returns the file for a canonical mask. A region is written whole, with the regions inside it."""
    series: Series = scan.header
    slices, file = scan.grid.to_file(mask).T[series.levels.round().astype(int)], io.BytesIO()
    if contours and not series.planes[0].placed:
        raise AutosegError(
            f"{series.path} has no position in the patient, which contours need. Use --format dicom-seg."
        )
    warnings.filterwarnings("ignore", module="highdicom")
    try:
        sources = {path: _source(path, series) for path in series.files}
        dataset = (_structure_set if contours else _segmentation)(slices, series, sources, labels)
        dataset.SoftwareVersions = [version("autoseg"), content_stamp(dataset) if is_prediction else "mask corrected"]
        for segment in () if is_prediction else dataset.SegmentSequence:
            segment.SegmentAlgorithmType = "SEMIAUTOMATIC"
        dataset.save_as(file, enforce_file_format=True)
    except Exception as error:
        if not is_files_fault(error):
            raise
        raise AutosegError(
            f"The headers in {series.path} cannot be referred to ({error}). Correct them, or use --format nifti."
        ) from error
    return file.getvalue()


def _source(path: Path, series: Series) -> Any:
    """Returns what a file of labels repeats of an image's header, with the attributes that anonymisers remove."""
    header = read_dataset(path)
    source = _item(**{keyword: str(header.get(keyword) or "") for keyword in _PATIENT_AND_STUDY})
    source.PatientSex = source.PatientSex if source.PatientSex in ("M", "F", "O") else ""
    source.update({keyword: header[keyword].value for keyword in _IF_STATED if header.get(keyword)})
    if source.get("PatientIdentityRemoved") == "YES" and "DeidentificationMethod" not in source:
        source.DeidentificationMethod = "As in the source images"
    for level in ("StudyInstance", "SeriesInstance", "FrameOfReference", "SOPInstance"):
        seeds = [series.name, level, path.name if level == "SOPInstance" else ""]
        setattr(
            source, f"{level}UID", header.get(f"{level}UID") or uid.generate_uid(entropy_srcs=list(map(ascii, seeds)))
        )
    source.SOPClassUID = header.get("SOPClassUID") or uid.SecondaryCaptureImageStorage
    source.NumberOfFrames = frame_count(header)
    return source


def _reference(source: Any, plane: Plane | None = None) -> Any:
    item = _item(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID)
    if plane and source.NumberOfFrames > 1:
        item.ReferencedFrameNumber = plane.frame + 1
    return item


def _stand_in(source: Any, plane: Plane, first: Plane, level: int) -> Any:
    """Returns a plain image in a slice's place. highdicom takes no mosaics, nor most scanners' multi-frame files."""
    image, steps = Dataset(dict(source.items())), np.array([first.across, first.down])
    del image.NumberOfFrames
    image.add_new("SOPClassUID", "UI", uid.CTImageStorage if plane.placed else uid.SecondaryCaptureImageStorage)
    image.add_new("SOPInstanceUID", "UI", f"1.{level}")
    image.Columns, image.Rows = plane.size
    image.file_meta = FileMetaDataset(_item(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    spacing = np.linalg.norm(steps, axis=1)
    geometry = {"PixelSpacing": spacing[::-1], "SliceThickness": [first.thickness or 1]}
    geometry |= {"ImagePositionPatient": plane.position, "ImageOrientationPatient": (steps / spacing[:, None]).ravel()}
    for keyword, values in geometry.items() if plane.placed else ():
        setattr(image, keyword, [format_number_as_ds(float(value)) for value in values])
    if not plane.placed:
        del image.FrameOfReferenceUID
        image.PatientOrientation = source.get("PatientOrientation", "")
    return image


def _refer_to_sources(dataset: Any, series: Series, sources: dict[Path, Any]) -> None:
    """Replaces a SEG's references to the stand-ins by those to the real images and their frames."""
    frames = dataset.PerFrameFunctionalGroupsSequence
    items = [item for frame in frames for item in frame.DerivationImageSequence[0].SourceImageSequence]
    planes = [series.planes[int(item.ReferencedSOPInstanceUID.removeprefix("1."))] for item in items]
    for item, plane in zip(items, planes, strict=True):
        item.update(_reference(sources[plane.path], plane))
        item.SpatialLocationsPreserved = "NO" if plane.tile else "YES"
    dataset.SourceImageSequence = list(map(_reference, sources.values()))
    dataset.ReferencedSeriesSequence[0].ReferencedInstanceSequence = list(map(_reference, sources.values()))


def _name(text: str) -> str:
    """Fits a name into DICOM's long string: 64 bytes, and no backslash."""
    return re.sub(r"[\\\x00-\x1f]", " ", text).encode()[:64].decode(errors="ignore")


def _segmentation(slices: np.ndarray, series: Series, sources: dict[Path, Any], labels: Labels) -> Any:
    if len(series.planes) > 1 and not series.planes[0].placed:
        raise AutosegError(f"{series.path} gives its frames no position, which a SEG needs. Use --format nifti.")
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
    images = [
        _stand_in(sources[series.planes[0].path], plane, series.planes[0], level)
        for level, plane in enumerate(series.planes)
    ]
    # Only all of an uneven series' frames tell how far each one reaches.
    options = {"content_label": "AUTOSEG", "omit_empty_frames": not series.is_uneven, **_identity(_SERIES_NUMBER)}
    dataset = highdicom.seg.Segmentation(images, pixels, "BINARY", segments, **options)
    _refer_to_sources(dataset, series, sources)
    if not series.planes[0].placed:
        dataset.PatientOrientation = images[0].PatientOrientation
    return dataset


def _identity(series_number: int) -> dict[str, Any]:
    """Returns highdicom's arguments for a new series of one instance, made by autoseg."""
    return {
        **dict.fromkeys(("manufacturer", "manufacturer_model_name", "series_description"), MAKER),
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


def _structure_set(slices: np.ndarray, series: Series, sources: dict[Path, Any], labels: Labels) -> Any:
    first, now = sources[series.files[0]], datetime.now()

    def contour(level: int, polygon: np.ndarray) -> Any:
        plane = series.planes[level]
        points = polygon[:, ::-1] @ (plane.across, plane.down) + plane.position
        item = _item(
            ContourImageSequence=[_reference(sources[plane.path], plane)],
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
    referenced = _item(
        SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=list(map(_reference, sources.values()))
    )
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
