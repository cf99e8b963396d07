"""How a scan's canonical grid maps to a network's: crop, flip, reorder the axes, resample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from autoseg.core.volume import Box, Volume, box_shape
from autoseg.images import label_maps, resampling
from autoseg.images.logit_stream import LogitStream, StreamReader
from autoseg.io import nifti
from autoseg.plans.configuration import InferenceConfig
from autoseg.plans.orientation import flipped_axes
from autoseg.plans.preparation import Preparation


@dataclass(frozen=True)
class Frame:
    scan_shape: tuple[int, ...]
    crop: Box
    flipped: tuple[int, ...]
    axis_order: tuple[int, ...]
    scan_spacing: tuple[float, ...]  # in that order
    config: InferenceConfig

    @property
    def cropped_shape(self) -> tuple[int, ...]:
        return tuple(box_shape(self.crop)[axis] for axis in self.axis_order)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.config.shape_for(self.cropped_shape, self.scan_spacing)

    @property
    def spacings(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Returns the scan's spacing and the network's."""
        return self.scan_spacing, self.config.spacing_for(self.scan_spacing)

    def view(self, array: np.ndarray) -> np.ndarray:
        """Returns a canonical (z, y, x) array cropped, flipped and with its axes in the network's order."""
        return np.flip(array[self.crop], self.flipped).transpose(self.axis_order)

    def labels_in(self, indices: np.ndarray) -> np.ndarray:
        """Returns a canonical label map on the network's grid, as `resample_labels` gives it."""
        method = self.config.methods.labels
        thick = method.thick_axis(*self.spacings)
        weights = resampling.matrices(self.cropped_shape, self.shape, method.kernel, thick, method.thick_kernel)
        return label_maps.resample_labels(self.view(indices), self.shape, weights)

    def weights_out(self) -> list[resampling.Weights]:
        method = self.config.methods.scores
        thick = method.thick_axis(*reversed(self.spacings))
        return resampling.matrices(self.shape, self.cropped_shape, method.kernel, thick, method.thick_kernel)


def frame_for(scan: Volume, preparation: Preparation, config: InferenceConfig) -> Frame:
    grid, order, spacing = scan.grid, preparation.axes_for(scan.grid, len(config.spacing)), scan.grid.spacing
    flipped: tuple[int, ...] = ()
    if preparation.orientation:
        flipped = flipped_axes(preparation.orientation)
    elif preparation.reader and not scan.is_picture:
        by_itk, header = preparation.reader.startswith("SimpleITK"), nifti.header_of(scan)
        spacing = nifti.stated_spacing(scan, in_millimetres=by_itk)
        if preparation.keeps_file_axes:
            flipped = grid.flipped
        elif not (header["qform_code"] or header["sform_code"]):  # ITK takes it for LPS, nibabel for LAS
            flipped = (1, 2) if by_itk else (2,)
    crop = _nonzero_box(scan.data) if preparation.crop_to_nonzero else tuple(slice(0, size) for size in grid.shape)
    return Frame(grid.shape, crop, flipped, order, tuple(spacing[axis] for axis in order), config)


def _nonzero_box(data: np.ndarray) -> Box:
    """Returns the box around all that is not zero, or all of a blank scan. For most scans it reads only the faces."""
    box = [slice(0, size) for size in data.shape[1:]]
    for axis in range(3):
        slices = np.moveaxis(data[(slice(None), *box)], axis + 1, 0)
        first = next((number for number, part in enumerate(slices) if part.any()), None)
        if first is None:
            break
        box[axis] = slice(first, len(slices) - next(n for n, part in enumerate(slices[::-1]) if part.any()))
    return tuple(box)


def mask_out(parts: Sequence[tuple[LogitStream, Frame]], values: np.ndarray, *, regions: bool) -> np.ndarray:
    """Returns the canonical mask, from the sum of scores that each lie on their own frame of one crop."""
    first = parts[0][1]
    sources = []
    for scores, frame in parts:
        order, weights = [frame.axis_order.index(axis) for axis in first.axis_order], frame.weights_out()
        sources.append((scores.permute(order), [weights[axis] for axis in order]))
    mask = np.zeros(first.scan_shape, values.dtype)
    label_maps.paint_resampled(sources, values, first.view(mask), regions=regions)
    return mask


def add_maps(maps: np.ndarray, scores: LogitStream, frame: Frame, finish: Callable[[Tensor], Tensor]) -> None:
    """Adds what `finish` makes of the resampled scores to canonical maps (output, z, y, x), a few slices at a time."""
    reader, (first, *plane) = StreamReader(scores), frame.weights_out()
    views = [frame.view(output) for output in maps]
    for rows in resampling.chunks((len(first), len(maps), *frame.cropped_shape[1:])):
        source = resampling.columns_of(first, rows)
        block = resampling.apply(reader[source, slice(None), slice(None)], [first[rows, source], *plane])
        for view, values in zip(views, finish(block).numpy(), strict=True):
            view[rows] += values.astype(maps.dtype)
