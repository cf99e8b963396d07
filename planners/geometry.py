"""A dataset's own spacing and shape, with the coarsest axis first."""

from dataclasses import dataclass

import numpy as np

from autoseg.images.volume import ANISOTROPY
from autoseg.plans.configuration import resampled_shape
from autoseg.plans.fingerprint import Fingerprint


@dataclass(frozen=True)
class Geometry:
    """`shape` is the median over the cases at `spacing`. Both are in `axis_order`."""

    axis_order: tuple[int, ...]
    spacing: np.ndarray
    shape: np.ndarray
    reason: str

    @property
    def is_flat(self) -> bool:
        return bool(self.shape[0] == 1)


def native_geometry(fingerprint: Fingerprint) -> Geometry:
    spacings = np.array([case.spacing for case in fingerprint.cases])
    sizes = np.median([case.shape_after_crop for case in fingerprint.cases], axis=0)
    spacing = np.percentile(spacings, 50, axis=0)
    reason = "the median spacing"
    coarse = int(spacing.argmax())
    in_plane = np.delete(spacing, coarse).max()
    if spacing[coarse] > ANISOTROPY * in_plane and ANISOTROPY * sizes[coarse] < np.delete(sizes, coarse).min():
        # Few and thick slices suffer from being thinned out, so follow the finer scans.
        finer = np.percentile(spacings[:, coarse], 10)
        spacing[coarse] = finer if finer >= in_plane else in_plane + 1e-5
        reason += ", and the 10th percentile across the thick slices"
    first = int(sizes.argmin() if sizes.min() == 1 else spacing.argmax())
    order = [first, *(axis for axis in range(3) if axis != first)]
    shapes = [resampled_shape(case.shape_after_crop, case.spacing, tuple(spacing)) for case in fingerprint.cases]
    return Geometry(tuple(order), spacing[order], np.median(shapes, axis=0)[order], reason)
