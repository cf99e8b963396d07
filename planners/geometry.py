"""A dataset's own spacing and shape, with the coarsest axis first."""

from dataclasses import dataclass
from statistics import mode

import numpy as np

from autoseg.core.volume import ANISOTROPY
from autoseg.plans.configuration import resampled_shape
from autoseg.plans.fingerprint import CaseFacts, Fingerprint
from autoseg.plans.preparation import slice_first


@dataclass(frozen=True)
class Geometry:
    """`shape` is the median, or another percentile, over the cases at `spacing`. Both are in `axis_order`."""

    axis_order: tuple[int, ...]
    spacing: np.ndarray
    shape: np.ndarray
    reason: str

    @property
    def is_flat(self) -> bool:
        return bool(self.shape[0] == 1)


def native_geometry(fingerprint: Fingerprint, percentile: float = 50) -> Geometry:
    cases = _in_one_plane(fingerprint.cases)
    spacings = np.array([case.spacing for case in cases])
    sizes = np.median([case.shape_after_crop for case in cases], axis=0)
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
    shapes = [resampled_shape(case.shape_after_crop, case.spacing, tuple(spacing)) for case in cases]
    return Geometry(tuple(order), spacing[order], np.percentile(shapes, percentile, axis=0)[order], reason)


def _in_one_plane(cases: tuple[CaseFacts, ...]) -> tuple[CaseFacts, ...]:
    """Returns a dataset of single slices, as if all lay in the commonest plane."""
    if not all(1 in case.shape for case in cases):
        return cases
    first = mode(case.shape.index(1) for case in cases)
    order = (first, *(axis for axis in range(3) if axis != first))

    def turned(case: CaseFacts) -> CaseFacts:
        axes = np.array(slice_first(case.shape, order))[np.argsort(order)]
        return case.replace(
            **{name: [getattr(case, name)[a] for a in axes] for name in ("spacing", "shape_after_crop")}
        )

    return tuple(map(turned, cases))
