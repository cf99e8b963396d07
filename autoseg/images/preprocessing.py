"""From a scan to a network's input. Training and prediction share this."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from autoseg.core.errors import AutosegError
from autoseg.core.parallel import memory_bytes
from autoseg.core.units import format_bytes
from autoseg.core.volume import Volume, bad_resampling, check_resampled
from autoseg.images import compartments, resampling
from autoseg.images.frame import Frame, frame_for
from autoseg.plans.configuration import InferenceConfig
from autoseg.plans.preparation import Channel, Preparation


def preprocess(scan: Volume, preparation: Preparation, config: InferenceConfig) -> tuple[Tensor, Frame]:
    """Returns the network's input, (channel, *axes) in the plan's order, and the way back to the scan."""
    if scan.is_picture != preparation.pictures:
        given, taken = ("a picture", "a volume") if scan.is_picture else ("a volume", "a picture")
        raise AutosegError(
            f"{scan.path} is {given}, but the model takes {taken}. Give it in the format of the training images."
        )
    frame = frame_for(scan, preparation, config)
    _check_room(scan, frame)
    body = None
    if any(channel.normalisation == "masked_zscore" for channel in preparation.channels):
        body = _fill_holes(frame.view(np.logical_or.reduce(scan.data)), flat=preparation.reader is None)
    method, channels = config.methods.image, []
    for channel, data in zip(preparation.channels, scan.data, strict=True):
        read = _normalising(frame.view(data), channel, body)
        thick = method.thick_axis(*frame.spacings)
        channels.append(resampling.resample_image(read, frame.cropped_shape, frame.shape, method, thick))
    if config.compartments is not None:
        sides = frame.view(compartments.sides(scan, config.compartments))
        channels.append(torch.from_numpy(resampling.nearest(sides, frame.shape).astype(np.float32)))
    return torch.stack(channels) if len(channels) > 1 else channels[0][None], frame


def _check_room(scan: Volume, frame: Frame) -> None:
    check_resampled(scan.grid, frame.shape, len(scan.data), scan.path, frame.cropped_shape)
    if (needed := 4 * (2 * len(scan.data) + 1) * math.prod(frame.shape)) > memory_bytes():
        cause = f"{format_bytes(needed)}, more than this machine's memory"
        raise bad_resampling(scan.grid, frame.shape, scan.path, cause)


def _fill_holes(mask: np.ndarray, *, flat: bool) -> Tensor:
    """Fills the mask's holes. Unless `flat`, a single slice has none, since they are open to either side of it."""
    filled = ndimage.binary_fill_holes(mask.squeeze() if flat else mask) if mask.size > 1 else mask
    return torch.from_numpy(filled.reshape(mask.shape).copy())


def _normalising(values: np.ndarray, channel: Channel, body: Tensor | None) -> Callable[[slice], Tensor]:
    """Returns a function that normalises some slices, so that the whole scan is never held in single precision."""

    def read(rows: slice) -> Tensor:
        return torch.from_numpy(np.array(values[rows], np.float32, order="C"))

    inside = body if channel.normalisation == "masked_zscore" and body is not None and body.any() else None
    match channel.normalisation:
        case "ct" if (ct := channel.ct) is not None:
            return lambda rows: read(rows).clamp_(ct.low, ct.high).sub_(ct.mean).div_(ct.std)
        case "zscore" | "masked_zscore":
            samples = (
                read(rows) if inside is None else read(rows)[inside[rows]] for rows in resampling.chunks(values.shape)
            )
            moments = [(x.numel(), *map(float, torch.std_mean(x, correction=0))) for x in samples if x.numel()]
            counts, deviations, means = np.array(moments).T
            offset = np.average(means, weights=counts)
            scale = np.average(deviations**2 + (means - offset) ** 2, weights=counts) ** 0.5
        case "rescale":
            offset = float(values.min())
            scale = float(values.max()) - offset
        case _:
            offset, scale = 0, 255 if channel.normalisation == "rgb" else 1

    def scaled(rows: slice) -> Tensor:
        result = read(rows).sub_(offset).div_(max(scale, 1e-8))
        return result if inside is None else result.mul_(inside[rows])

    return scaled
