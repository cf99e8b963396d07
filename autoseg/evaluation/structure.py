"""Scores of two masks' connected components, centrelines and likeness as images."""

import numpy as np

from autoseg.core.volume import bounding_box, pad_box
from autoseg.images.components import connected_components, skeleton_of

_LEAST_IOU = 0.1
WINDOW = 7
_C1, _C2 = 0.01**2, 0.03**2


def lesion_scores(reference: np.ndarray, prediction: np.ndarray) -> dict[str, float | None]:
    """Returns the shares of matched components: those with an IoU of a tenth with the components they touch."""
    (true, true_sizes), (found, found_sizes) = connected_components(reference), connected_components(prediction)
    both = reference & prediction
    pairs, shared = np.unique(true[both].astype(np.int64) << 32 | found[both], return_counts=True)
    numbers, sizes = ((pairs >> 32) - 1, (pairs & 2**32 - 1) - 1), (true_sizes, found_sizes)
    scores: dict[str, float | None] = {}
    for side, name in ((1, "lesion_precision"), (0, "lesion_recall")):
        overlap = np.bincount(numbers[side], shared, len(sizes[side]))
        touched = np.bincount(numbers[side], sizes[1 - side][numbers[1 - side]], len(sizes[side]))
        matched = overlap >= _LEAST_IOU * (sizes[side] + touched - overlap)
        scores[name] = float(matched.mean()) if len(matched) else None
    return scores


def dissimilarity(reference: np.ndarray, prediction: np.ndarray, axes: list[int]) -> float:
    """Returns the sum over the voxels of 1 - SSIM (Wang et al. 2004). Only windows with a difference add to it."""
    if not (differs := reference != prediction).any():
        return 0
    box = pad_box(bounding_box(differs), [WINDOW - 1] * 3, differs.shape)

    # scikit-image gives the same in 8 times the time: 0.53 s against 0.07 s for a box of 120x200x200 voxels.
    def counts(mask: np.ndarray) -> np.ndarray:
        margins = [(WINDOW // 2,) * 2 if axis in axes else (0, 0) for axis in range(3)]
        sums: np.ndarray = np.pad(mask[box], margins).view(np.uint8)
        for axis in axes:
            rows = np.moveaxis(sums.astype(np.uint16 if axis == 2 else np.uint8, copy=False), axis, 0)
            total: np.ndarray = rows[WINDOW - 1 :].copy(order="K")
            for start in range(WINDOW - 1):
                total += rows[start : start - WINDOW + 1]
            sums = np.moveaxis(total, 0, axis)
        return sums

    size, unlike = WINDOW ** len(axes), counts(differs)
    x, y, d = (sums[unlike > 0] / np.float32(size) for sums in (counts(reference), counts(prediction), unlike))
    unbiased = size / (size - 1)
    covariance, variances = unbiased * ((x + y - d) / 2 - x * y), unbiased * (x - x * x + y - y * y)
    similarity = (2 * x * y + _C1) * (2 * covariance + _C2) / ((x * x + y * y + _C1) * (variances + _C2))
    return float((1 - similarity).sum(dtype=np.float64))


def centreline_dice(reference: np.ndarray, prediction: np.ndarray) -> float:
    """Returns clDice (Shit et al. 2021): the harmonic mean of each skeleton's share that lies in the other mask."""
    shares = [other[skeleton_of(mask)] for mask, other in ((reference, prediction), (prediction, reference))]
    sensitivity, precision = (float(share.mean()) if len(share) else 0 for share in shares)
    return 2 * sensitivity * precision / (sensitivity + precision) if sensitivity + precision else 0
