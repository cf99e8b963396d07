"""DICOM as scanners and planning systems write it, made with pydicom alone, and read without autoseg."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from skimage.draw import polygon2mask
from skimage.measure import find_contours

from tests.helpers import AFFINE

LPS = np.diag([-1.0, -1, 1, 1])


def item(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def _save(dataset, path):
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def _decimals(values):
    return [f"{value:.9g}" for value in values]


def write_series(folder, image, affine=AFFINE, *, name="{:03d}.dcm", multi_frame=False, slope=1, **tags):
    """`image` is (column, row, slice) and `affine` is to RAS, as in NIfTI. Returns the files."""
    lps = LPS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    stored = np.rint((image.T + 1024.0) / slope).astype("<u2")
    orientation = {"ImageOrientationPatient": _decimals((lps[:3, :2] / spacing[:2]).T.ravel())}
    measures = {"PixelSpacing": _decimals(spacing[1::-1]), "SliceThickness": 7}
    rescale = {"RescaleSlope": slope, "RescaleIntercept": -1024}
    positions = [{"ImagePositionPatient": _decimals(lps[:3] @ (0, 0, level, 1))} for level in range(len(stored))]
    common = {
        **{f"{part}UID": uid.generate_uid() for part in ("StudyInstance", "SeriesInstance", "FrameOfReference")},
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": "Müller^Erika",
        "PatientID": "",
        "SeriesNumber": 2,
        "StudyDate": "20200102",
        "StudyTime": "120000",
        "StudyID": "1",
        "Rows": stored.shape[1],
        "Columns": stored.shape[2],
        "SamplesPerPixel": 1,
        "PixelRepresentation": 0,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
    }
    if multi_frame:
        shared = item(
            PlaneOrientationSequence=[item(**orientation)],
            PixelMeasuresSequence=[item(**measures)],
            PixelValueTransformationSequence=[item(**rescale)],
        )
        own = [
            {
                "SOPClassUID": uid.EnhancedCTImageStorage,
                "NumberOfFrames": len(stored),
                "SharedFunctionalGroupsSequence": [shared],
                "PerFrameFunctionalGroupsSequence": [item(PlanePositionSequence=[item(**p)]) for p in positions],
                "PixelData": stored.tobytes(),
            }
        ]
    else:
        own = [
            orientation | measures | rescale | position | {"PixelData": pixels.tobytes(), "InstanceNumber": 1}
            for position, pixels in zip(positions, stored, strict=True)
        ]
    numbers = np.random.default_rng(0).permutation(len(own))
    return [
        _save(item(**common | each | tags, SOPInstanceUID=uid.generate_uid()), Path(folder, name.format(number)))
        for number, each in zip(numbers, own, strict=True)
    ]


def series_uid(files):
    return pydicom.dcmread(files[0]).SeriesInstanceUID


def write_report(path):
    names = ("SOPInstanceUID", "SeriesInstanceUID")
    return _save(
        item(SOPClassUID=uid.BasicTextSRStorage, Modality="SR", **{n: uid.generate_uid() for n in names}), path
    )


def write_rtstruct(path, files, structures, affine=AFFINE):
    """`structures` are masks (column, row, slice) by name. Holes are contours of their own."""
    source, rois, outlines = pydicom.dcmread(files[0]), [], []
    for number, (name, inside) in enumerate(structures.items(), 1):
        contours = [
            item(
                ContourGeometricType="CLOSED_PLANAR",
                ContourData=_decimals(nibabel.affines.apply_affine(LPS @ affine, np.insert(xy, 2, z, 1)).ravel()),
            )
            for z in range(inside.shape[2])
            for xy in find_contours(inside[..., z], 0.5)
        ]
        rois.append(item(ROINumber=number, ROIName=name))
        outlines.append(item(ReferencedROINumber=number, ContourSequence=contours))
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=source.SeriesInstanceUID)])
    dataset = item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=rois,
        ROIContourSequence=outlines,
        RTROIObservationsSequence=[],
    )
    return _save(dataset, path)


def read_rtstruct(path, shape, affine):
    """Masks by name. It adds a slice's polygons, as the simplest readers do."""
    dataset, masks = pydicom.dcmread(path), {}
    for roi, outline in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True):
        mask = masks[roi.ROIName] = np.zeros(shape, bool)
        for contour in outline.get("ContourSequence", ()):
            points = nibabel.affines.apply_affine(np.linalg.inv(LPS @ affine), np.reshape(contour.ContourData, (-1, 3)))
            assert np.allclose(points[:, 2], round(points[0, 2]), atol=0.01)
            mask[..., round(points[0, 2])] |= polygon2mask(shape[:2], points[:, :2] + 1e-3)
    return masks


def read_seg(path, shape, affine):
    dataset = pydicom.dcmread(path)
    masks = {segment.SegmentLabel: np.zeros(shape, bool) for segment in dataset.SegmentSequence}
    frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    for groups, frame in zip(dataset.PerFrameFunctionalGroupsSequence, frames, strict=True):
        corner = np.linalg.solve(LPS @ affine, [*groups.PlanePositionSequence[0].ImagePositionPatient, 1])
        assert np.allclose(corner[:3], (0, 0, round(corner[2])), atol=0.01)
        number = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        list(masks.values())[number - 1][..., round(corner[2])] = frame.T
    return masks
