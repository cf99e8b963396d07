"""What the fingerprint keeps to know a case again."""

import numpy as np

from autoseg.core.files import file_digest
from autoseg.core.volume import Volume
from autoseg.datasets.layouts import Case
from autoseg.images.landmarks import landmarks_of
from autoseg.images.traits import scan_traits
from autoseg.io.marks import mask_digest
from autoseg.plans.fingerprint import CaseRecord


def record_case(case: Case, scan: Volume, mask: np.ndarray, content: str | None) -> CaseRecord:
    """`content` is a digest of the scan's voxels."""
    files = case.digest(file_digest)
    return CaseRecord(
        files=files,
        content=content,
        traits=scan_traits(scan),
        landmarks=landmarks_of(scan.data[0]),
        labels=mask_digest(mask),
    )
