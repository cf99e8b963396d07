"""Every score that needs the masks themselves, not only their counts, for each label and region of a case."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from autoseg.core.volume import Grid, join_boxes, pad_box
from autoseg.evaluation.overlap import Scores
from autoseg.evaluation.structure import WINDOW, centreline_dice, dissimilarity, lesion_scores
from autoseg.evaluation.surfaces import surface_scores
from autoseg.images.components import thickness_of
from autoseg.plans.labels import boxes_of

_THIN_VOXELS = 12  # what is thicker has no centreline to speak of, and thinning it would take minutes


def measure_case(
    reference: np.ndarray,
    prediction: np.ndarray,
    grid: Grid,
    regions: Mapping[str, Sequence[int]],
    tolerance_mm: float,
    *,
    picture: bool = False,
) -> tuple[dict[str, Scores], dict[str, Scores]]:
    """Returns the scores by label value as text, and by region, for those that either mask holds."""
    boxes = boxes_of(reference), boxes_of(prediction)

    def measure(targets: Mapping[str, Sequence[int]]) -> dict[str, Scores]:
        scores = {}
        for key, values in targets.items():
            if present := [side[value] for side in boxes for value in values if value in side]:
                box = pad_box(join_boxes(present), [WINDOW // 2] * 3, grid.shape)
                masks = [_among(mask[box], values) for mask in (reference, prediction)]
                scores[key] = _measure(masks[0], masks[1], grid, tolerance_mm, picture)
        return scores

    return measure({str(value): [value] for side in boxes for value in side}), measure(regions)


def _among(mask: np.ndarray, values: Sequence[int]) -> np.ndarray:
    return np.ascontiguousarray(np.isin(mask, values) if values[1:] else mask == values[0])


def _measure(reference: np.ndarray, prediction: np.ndarray, grid: Grid, tolerance_mm: float, picture: bool) -> Scores:
    steps, flat = grid.affine[:3, :3], [size == 1 for size in grid.shape]
    axes = [axis for axis in range(3) if not flat[axis]]
    counts, voxels = (np.count_nonzero(reference), np.count_nonzero(prediction)), math.prod(grid.shape)
    if all(counts) and axes:
        surface = surface_scores(reference, prediction, steps, flat, tolerance_mm)
    else:
        diagonal = math.hypot(*(grid.shape[axis] * grid.spacing[axis] for axis in axes))
        surface = {"hd95": diagonal, "assd": diagonal, "nsd": float(all(counts))}
    guide = reference if counts[0] else prediction
    thin = len(axes) > 1 and (any(flat) or thickness_of(guide, (1, 1, 1), axes) < _THIN_VOXELS)
    scores = {
        **surface,
        "volume_error": abs(counts[0] - counts[1]) * (1 if picture else grid.voxel_ml),
        **lesion_scores(reference, prediction),
        "cldice": (centreline_dice(reference, prediction) if all(counts) else 0) if thin else None,
        "mse": np.count_nonzero(reference != prediction) / voxels,
        "ssim": 1 - dissimilarity(reference, prediction, axes) / voxels if axes else None,
    }
    return {name: None if score is None else float(score) for name, score in scores.items()}
