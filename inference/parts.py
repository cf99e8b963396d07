"""A public model as its wrapper runs it: on a grid of its own, in parts whose masks are merged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from autoseg.core.progress import say
from autoseg.core.volume import Box, Grid, Volume, bounding_box, check_resampled, check_size, grow_box, pad_box
from autoseg.inference.predictor import CERTAIN
from autoseg.inference.segmenting import Pipeline, Segmented
from autoseg.inference.stage import OnProgress
from autoseg.plans.labels import Labels, values_in
from autoseg.plans.model import ModelSpec

_MARGIN_MM = 20  # around what the locator finds


@dataclass(frozen=True)
class Part:
    pipeline: Pipeline
    values: np.ndarray  # the merged mask's value for each of its own, or 0 for a label that is not wanted


@dataclass(frozen=True)
class _Started:
    """A scan on the wrapper's grid, and the way back."""

    scan: Volume
    shape: tuple[int, ...]
    box: Box
    on_progress: OnProgress
    search: None = None


@dataclass(frozen=True, kw_only=True)
class MergedPipeline(Pipeline):
    """Its `predictors` are the first part's, which stand for all in the checks of a scan."""

    parts: Sequence[Part]
    labels: Labels
    spacing_mm: float | None
    locator: "MergedPipeline | None" = None

    @property
    def model(self) -> ModelSpec:
        return super().model.replace(labels=self.labels)

    def start(self, scan: Volume, on_progress: OnProgress = None) -> list[Any]:
        resampled = _resampled(scan, self.spacing_mm) if self.spacing_mm else scan
        box = tuple(slice(0, size) for size in resampled.grid.shape)
        if self.locator:
            rough = self.locator.finish(self.locator.start(scan), scan.grid.spacing, probabilities=False).mask
            if set(values_in(rough)) == set(self.labels.values):
                shape, spacing = resampled.grid.shape, resampled.grid.spacing
                box = pad_box(bounding_box(_nearest(rough, shape)), [round(_MARGIN_MM / mm) for mm in spacing], shape)
                box = grow_box(box, [max(self.model.configuration.patch_size)] * 3, shape)
            else:
                say(f"{scan.path}: the coarse model did not find each of the labels, so the whole scan is searched.")
        return [_Started(resampled, scan.grid.shape, box, on_progress)]

    def finish(self, predictions: Sequence[Any], spacing: Sequence[float], *, probabilities: bool) -> Segmented:
        (started,) = predictions
        if probabilities:
            check_size((self.labels.outputs, *started.shape), f"{started.scan.path}, with a map for each label,")
        merged = self._merged(started.scan, started.box, started.on_progress, probabilities=probabilities)
        if _reaches_a_cut(merged.mask, started.box):
            say(f"{started.scan.path}: a label reaches beyond what the coarse model found, so the whole scan is run.")
            whole = tuple(slice(0, size) for size in merged.mask.shape)
            merged = self._merged(started.scan, whole, started.on_progress, probabilities=probabilities)
        maps = None if merged.probabilities is None else _nearest(merged.probabilities, started.shape)
        return replace(merged, mask=_nearest(merged.mask, started.shape), probabilities=maps)

    def _merged(self, scan: Volume, box: Box, on_progress: OnProgress, *, probabilities: bool) -> Segmented:
        mask, confidences = np.zeros(scan.grid.shape, self.labels.mask_values.dtype), []
        maps = np.zeros((self.labels.outputs, *mask.shape), np.uint16) if probabilities else None
        if (data := scan.data[(slice(None), *box)]).shape != scan.data.shape:
            scan = replace(scan, data=data, grid=_grid(data.shape[1:], scan.grid.spacing))
        for number, part in enumerate(self.parts):

            def progress(done: float, number: int = number) -> None:
                if on_progress:
                    on_progress((number + done) / len(self.parts))

            # A copy of a predictor has engines of its own, whose memory is free again for the next part.
            pipeline = replace(part.pipeline, predictors=[p.with_speed() for p in part.pipeline.predictors])
            found = pipeline.finish(pipeline.start(scan, progress), scan.grid.spacing, probabilities=probabilities)
            values = part.values[found.mask]
            np.copyto(mask[box], values, where=values > 0)
            if values.any():
                confidences.append(found.confidence)
            if maps is not None and found.probabilities is not None:
                for value, output in zip(
                    part.values[pipeline.model.learnt.mask_values], found.probabilities, strict=True
                ):
                    if value:
                        maps[1 + self.labels.values.index(value)][box] = output
        if maps is not None:  # the background is what the labels leave
            maps[0] = CERTAIN - np.minimum(maps.sum(0, dtype=np.uint32), CERTAIN)
        return Segmented(mask, fmean(confidences or [0.0]), maps)


def _grid(shape: Sequence[int], spacing: Sequence[float]) -> Grid:
    return Grid(tuple(shape[::-1]), np.diag([*spacing[::-1], 1.0]))


def _resampled(scan: Volume, spacing_mm: float) -> Volume:
    """Resamples linearly, between grids that share their corner voxels' centres, as scipy's zoom does for a wrapper."""
    zooms = np.array(scan.grid.spacing, np.float32).astype(float) / spacing_mm  # from a header's single precision
    shape = tuple(max(1, round(size)) for size in (zooms * scan.grid.shape).tolist())
    check_resampled(scan.grid, shape, len(scan.data), scan.path)
    values = torch.from_numpy(np.array(scan.data, np.float32, order="C"))
    values = functional.interpolate(values[None], shape, mode="trilinear", align_corners=True)[0]
    if scan.data.dtype.kind in "iu":  # The wrapper cuts off fractions, which would blank a scan of values under 1.
        values.add_(values.sign(), alpha=1e-3).trunc_()
    return replace(scan, data=values.numpy(), grid=_grid(shape, [spacing_mm] * 3))


def _nearest(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Takes the last three axes to a grid that shares their corner voxels' centres."""
    for axis in (-1, -2, -3):
        if array.shape[axis] != shape[axis]:
            array = array.take((np.linspace(0, array.shape[axis] - 1, shape[axis]) + 0.5).astype(int), axis)
    return array


def _reaches_a_cut(mask: np.ndarray, box: Box) -> bool:
    """Returns whether a label lies on a face of the box that is not a face of the scan."""
    return any(
        (side.start > 0 and mask.take(side.start, axis).any())
        or (side.stop < mask.shape[axis] and mask.take(side.stop - 1, axis).any())
        for axis, side in enumerate(box)
    )
