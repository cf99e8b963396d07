"""What one reading of a case yields."""

import hashlib
from dataclasses import dataclass

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.limits import MAX_LABELS
from autoseg.core.volume import bounding_box, box_shape, join_boxes
from autoseg.datasets.annotation import Annotation
from autoseg.datasets.cases import Case
from autoseg.datasets.hounsfield import lacks_intercept
from autoseg.datasets.references import read_reference
from autoseg.datasets.scans import load_scan
from autoseg.datasets.slices import Slices
from autoseg.datasets.smoothed import solid_values
from autoseg.io.dicom.series import Series
from autoseg.planners.case_record import record_case
from autoseg.planners.label_facts import LabelInCase, measure_labels
from autoseg.plans.fingerprint import CaseRecord
from autoseg.plans.labels import Labels, values_in

_PLACEMENTS = {
    "lost header": ("Labels without a header take their image's geometry",),
    "resampled": ("Labels on another grid than their image are placed by world position",),
}
_MOST_MASK_VALUES = 16


@dataclass(frozen=True)
class CaseStatistics:
    case: Case
    picture: bool
    modality: str | None  # these two are DICOM's
    patient: str | None
    spacing: tuple[float, ...]
    shape: tuple[int, ...]
    shape_after_crop: tuple[int, ...]
    content: str | None
    record: CaseRecord
    samples: np.ndarray  # (channel, sample)
    low: np.ndarray  # each channel's second percentile
    intensity: tuple[float, float]
    label_stats: dict[int, LabelInCase]
    unknown: tuple[int, ...]  # as in `Reference`
    slices: Slices | None
    outside_crop: set[int]
    notes: tuple[str, ...]  # what was assumed in reading it
    mask_like: tuple[int, ...]  # the channels that hold only a few whole numbers
    lacks_intercept: bool
    palette: dict[int, tuple[int, ...]]


def measure_case_statistics(
    case: Case, channels: tuple[str, ...] | None, labels: Labels | None, samples: int
) -> CaseStatistics:
    scan = load_scan(case.scan, channels)
    # The stated labels are looked at later, once all cases have shown what the labels are.
    only_slices = Annotation(slices=case.annotation.slices)
    reference = read_reference(case.labels, scan, labels).as_stated(only_slices, scan.grid, case.label)
    mask, dicom = reference.mask, scan.header.first if isinstance(scan.header, Series) else None
    values = values_in(mask)
    declared = labels is not None and set(values) <= {*labels.values, labels.ignore}
    if scan.grid.shape[0] == 1 and not declared and solid_values(mask) is not None:
        raise AutosegError(
            f"{case.label} holds {len(values):,} values, most of them only along edges: it was resized with "
            "interpolation, or smoothed. Resize it with nearest neighbours, or list its values in dataset.json."
        )
    if len(values) > MAX_LABELS:
        raise AutosegError(f"{case.label} holds {len(values):,} values; labels may have {MAX_LABELS}. Is it an image?")
    crop = bounding_box((scan.data != 0).any(axis=0))
    box = bounding_box(mask != 0)
    outside: set[int] = set()
    if values and join_boxes([box, crop]) != crop:
        beyond = mask.copy()
        beyond[crop] = 0
        outside = set(values_in(beyond))
    ignore = (labels and labels.ignore) or 0
    foreground = np.flatnonzero((mask[box] != 0) & (mask[box] != ignore))
    chosen = np.random.default_rng(0).choice(foreground, samples if len(foreground) else 0)
    sparse = scan.data[(slice(None), *(slice(None, None, 1 + size // 48) for size in mask.shape))]
    return CaseStatistics(
        case=case,
        picture=scan.is_picture,
        modality=dicom.modality if dicom else None,
        patient=dicom.patient if dicom else None,
        spacing=scan.grid.spacing,
        shape=scan.grid.shape,
        shape_after_crop=box_shape(crop),
        content=(content := content_digest(scan.data)),
        record=record_case(case, scan, mask, content),
        samples=np.stack([channel[box][np.unravel_index(chosen, box_shape(box))] for channel in scan.data]),
        low=np.percentile(sparse.reshape(len(sparse), -1), 2, axis=1),
        intensity=(float(sparse[0].mean(dtype=float)), float(sparse[0].std(dtype=float))),
        label_stats=measure_labels(mask, scan.grid.spacing, reference.slices),
        unknown=reference.unknown,
        slices=reference.slices,
        outside_crop=outside,
        notes=(*reference.notes, *_PLACEMENTS.get(reference.placement, ())),
        mask_like=tuple(number for number, channel in enumerate(scan.data) if _is_mask_like(channel, sparse[number])),
        lacks_intercept=lacks_intercept(scan.data[0]),
        palette=reference.palette,
    )


def _is_mask_like(channel: np.ndarray, sample: np.ndarray) -> bool:
    values = np.unique(sample)
    is_few = len(values) <= _MOST_MASK_VALUES and values[0] == 0 and (values % 1 == 0).all()
    return bool(is_few and channel.max() <= 255 and channel.any())


def content_digest(data: np.ndarray) -> str | None:
    """Returns a digest that copies of a scan share, whatever their type and axis order. A blank scan has none."""
    if data.min() == data.max():
        return None
    content = hashlib.sha256(str(data.shape).encode())
    for channel in data:
        for start in range(0, len(channel), 8):
            content.update(np.ascontiguousarray(channel[start : start + 8], np.float32).data)
    return content.hexdigest()
