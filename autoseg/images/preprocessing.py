"""From a scan to a network's input and back. Training and prediction share this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from autoseg.errors import AutosegError
from autoseg.images import label_maps, resampling
from autoseg.images.volume import Box, Volume, bounding_box, box_shape
from autoseg.parallel import memory_bytes
from autoseg.plans.configuration import Configuration
from autoseg.plans.preparation import Channel, Preparation, slice_first
from autoseg.units import format_bytes, format_shape


@dataclass(frozen=True)
class Frame:
    """How a scan's canonical grid maps to the network's: crop, reorder the axes, resample."""

    scan_shape: tuple[int, ...]
    crop: Box
    axis_order: tuple[int, ...]
    shape: tuple[int, ...]
    thick: int | None
    averages: bool

    @property
    def cropped_shape(self) -> tuple[int, ...]:
        return tuple(box_shape(self.crop)[axis] for axis in self.axis_order)

    def view(self, array: np.ndarray) -> np.ndarray:
        """A canonical (z, y, x) array, cropped and reordered."""
        return array[self.crop].transpose(self.axis_order)

    def labels_in(self, indices: np.ndarray) -> np.ndarray:
        """A canonical label map on the network's grid, as `resample_labels` gives it."""
        kernel: resampling.Kernel = "area" if self.averages else "linear"
        weights = resampling.matrices(self.cropped_shape, self.shape, kernel, self.thick)
        return label_maps.resample_labels(self.view(indices), self.shape, weights)


def mask_out(parts: Sequence[tuple[Tensor, Frame]], values: np.ndarray, *, regions: bool) -> np.ndarray:
    """The canonical mask, from the sum of scores that each lie on their own frame of one crop."""
    first = parts[0][1]
    sources = []
    for scores, frame in parts:
        weights = resampling.matrices(frame.shape, frame.cropped_shape, "linear", frame.thick)
        order = [frame.axis_order.index(axis) for axis in first.axis_order]
        sources.append((scores.permute(0, *(axis + 1 for axis in order)), [weights[axis] for axis in order]))
    mask = np.zeros(first.scan_shape, values.dtype)
    first.view(mask)[...] = values[label_maps.decide_resampled(sources, regions=regions)]
    return mask


def preprocess(
    scan: Volume, preparation: Preparation, configuration: Configuration, outputs: int
) -> tuple[Tensor, Frame]:
    """The network's input, (channel, *axes) in the plan's order, and the way back to the scan."""
    if scan.is_picture != preparation.pictures:
        kinds = ("a NIfTI volume", "a picture")
        raise AutosegError(
            f"{scan.path} is {kinds[scan.is_picture]}, but the model takes {kinds[preparation.pictures]}. "
            "Give it in the format of the training images."
        )
    nonzero = (scan.data != 0).any(axis=0)
    crop = bounding_box(nonzero) if preparation.crop_to_nonzero else tuple(map(slice, (0,) * 3, nonzero.shape))
    order = preparation.axis_order
    if len(configuration.spacing) == 2:
        order = slice_first(scan.grid.shape, order)
    spacing = tuple(scan.grid.spacing[axis] for axis in order)
    shape = configuration.shape_for(tuple(box_shape(crop)[axis] for axis in order), spacing)
    averages = configuration.interpolation == "area"
    thick = None if averages else resampling.thick_axis(spacing, configuration.spacing_for(spacing))
    frame = Frame(scan.grid.shape, crop, order, shape, thick, averages)
    _check_resampled_size(scan, frame, len(scan.data) + outputs)

    body = None
    if any(channel.normalisation == "masked_zscore" for channel in preparation.channels):
        body = _fill_holes(frame.view(nonzero))
    image = torch.empty(len(scan.data), *shape)
    for number, channel in enumerate(preparation.channels):
        values = np.array(frame.view(scan.data[number]), np.float32, order="C")
        normalised = _normalise(torch.from_numpy(values), channel, body)
        image[number] = resampling.resample_image(normalised, shape, configuration.interpolation, thick)
    return image, frame


def _check_resampled_size(scan: Volume, frame: Frame, maps: int) -> None:
    needed = 4 * (maps + 1) * math.prod(frame.shape)
    vanishes = max(frame.shape) < 3 and max(frame.cropped_shape) > 30
    if vanishes or needed > memory_bytes():
        cause = "too few to segment" if vanishes else f"{format_bytes(needed)}, more than this machine's memory"
        raise AutosegError(
            f"{scan.path} has a spacing of {format_shape(scan.grid.spacing)} mm, which resamples to "
            f"{format_shape(frame.shape)} voxels: {cause}. Check the spacing and units in its header."
        )


def _fill_holes(mask: np.ndarray) -> Tensor:
    filled = ndimage.binary_fill_holes(mask.squeeze()) if mask.size > 1 else mask
    return torch.from_numpy(np.ascontiguousarray(filled.reshape(mask.shape)))


def _normalise(values: Tensor, channel: Channel, body: Tensor | None) -> Tensor:
    match channel.normalisation:
        case "ct" if (ct := channel.ct) is not None:
            return values.clamp_(ct.low, ct.high).sub_(ct.mean).div_(ct.std)
        case "masked_zscore" if body is not None and body.any():
            return _standardise(values, values[body]).mul_(body)
        case "zscore" | "masked_zscore":
            return _standardise(values, values)
        case "rgb":
            return values.div_(255)
        case "rescale":
            return values.sub_(values.min()).div_(values.max().clamp(min=1e-8))
    return values


def _standardise(values: Tensor, sample: Tensor) -> Tensor:
    std, mean = torch.std_mean(sample, correction=0)
    return values.sub_(mean).div_(std.clamp(min=1e-8))
