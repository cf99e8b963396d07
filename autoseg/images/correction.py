"""Corrections of MR scans, and masks of the brain or body. Arrays are canonical (z, y, x)."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from autoseg.core.volume import Volume
from autoseg.images.components import connected_components
from autoseg.images.roi import body_mask
from autoseg.plans.preparation import Mask, Preparation

_N4_SIDE, _MASK_SIDE = 32, 128
_N4_ITERATIONS = [25] * 3
_BODY_LEVEL = 0.5
_SCALP_MM, _MARGIN_MM = 7, 3  # what is thinner than twice the first is cut off; the second keeps the brain's surface
_NOISE_MM, _CISTERN_MM = 1, 20
_SKULL_LEVEL = 0.55  # of the tissue's intensity
_LEAST_LOBE = 0.2  # of the largest mass
_PEAK_RANGE = 0.2, 0.8


def correct(scan: Volume, preparation: Preparation) -> Volume:
    if not preparation.corrections:
        return scan
    data = scan.data.astype(np.float32, order="C")
    channels = zip(data, preparation.channels, strict=True)
    images = [image for image, channel in channels if channel.normalisation != "ct" and np.ptp(image)]
    for image in images:
        if preparation.slab_correction:
            image *= slab_gains(image)[:, None, None]
        if preparation.bias_correction:
            image /= bias_field(image)
    if preparation.mask and images:
        outside = ~mask_of(images[0], scan.grid.spacing, preparation.mask)
        for image in images:
            image[outside] = 0
    return replace(scan, data=data)


def shrunk(image: np.ndarray, sides: int | np.ndarray) -> np.ndarray:
    """Returns the means over blocks, with at most `sides` of them along each axis."""
    for axis, (size, side) in enumerate(zip(image.shape, np.broadcast_to(sides, 3), strict=True)):
        if size > side:
            starts = np.arange(side) * size // side
            counts = np.diff(starts, append=size).reshape(-1, *[1] * (2 - axis)).astype(np.float32)
            image = np.add.reduceat(image, starts, axis, np.float32) / counts
    return image


def enlarged(small: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Interpolates linearly to `shape`, between the same outer edges."""
    for axis in (2, 1, 0):
        size = small.shape[axis]
        places = np.clip((np.arange(shape[axis]) + 0.5) * size / shape[axis] - 0.5, 0, size - 1)
        weights = np.clip(1 - np.abs(places[:, None] - np.arange(size)), 0, None).astype(np.float32)
        small = np.moveaxis(np.tensordot(weights, small, (1, axis)), 0, axis)
    return small


def tissue_in(image: np.ndarray) -> np.ndarray:
    """Returns what is brighter than air, by Otsu's threshold. Vessels and fat are clipped, or it would find those."""
    from skimage.filters import threshold_otsu

    clipped = np.minimum(image, np.percentile(image, 95))
    bright = clipped > threshold_otsu(clipped.ravel())
    has_air = bright.any() and clipped[~bright].mean() < 0.5 * clipped[bright].mean()
    return bright if has_air else np.ones_like(bright)


def bias_field(image: np.ndarray) -> np.ndarray:
    """Estimates the bias field by N4 (Tustison et al. 2010) on a small copy. Its mean in the tissue is 1."""
    from autoseg.io.itk import sitk

    small = shrunk(image, _N4_SIDE * (4 if 1 in image.shape else 1))
    tissue = tissue_in(small) & (small > 0)
    if tissue.sum() < 16 or small.squeeze().ndim < 2:
        return np.ones((1, 1, 1), np.float32)
    source, mask = (sitk.GetImageFromArray(array.squeeze()) for array in (small, tissue.view(np.uint8)))
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations(_N4_ITERATIONS)
    n4.SetNumberOfThreads(1)  # so that its sums have one order on every machine
    n4.Execute(source, mask)
    field = np.exp(sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(source))).reshape(small.shape)
    return enlarged(np.nan_to_num(field / field[tissue].mean(), nan=1), image.shape)


def slab_gains(image: np.ndarray) -> np.ndarray:
    """Returns the factor for each axial slice that brings its tissue's median to the trend of its neighbours'.

    Where the slabs of a time-of-flight scan meet, a few slices are darker or brighter.
    """
    sparse = image[:, :: math.ceil(image.shape[1] / _MASK_SIDE), :: math.ceil(image.shape[2] / _MASK_SIDE)]
    tissue = ndimage.minimum_filter(tissue_in(sparse) & (sparse > 0), (1, 5, 5))  # without the scalp
    counts = tissue.sum(axis=(1, 2))
    if len(levels := np.flatnonzero(counts > 0.1 * counts.max())) < 5:
        return np.ones(len(image), np.float32)
    medians, weights = np.log([np.median(sparse[level][tissue[level]]) for level in levels]), np.ones(len(levels))
    for _ in range(20):  # to the least absolute deviations, so that the faulty slices do not bend it
        trend = np.polynomial.Polynomial.fit(levels, medians, 2, w=weights)(levels)
        weights = (np.abs(medians - trend) + 1e-3) ** -0.5
    return np.exp(np.interp(np.arange(len(image)), levels, trend - medians)).astype(np.float32)


def mask_of(image: np.ndarray, spacing: Sequence[float], kind: Mask) -> np.ndarray:
    """Returns the mask of the body or the brain. Where no brain can be told, it is the body's."""
    # The brain's distances are taken on voxels of 1.5 mm or more, which bounds the padding.
    extent = np.multiply(spacing, image.shape)
    small = shrunk(image, np.clip(extent // 1.5, 1, _MASK_SIDE).astype(int) if kind == "brain" else _MASK_SIDE)
    mask = _brain_in(small, extent / small.shape) if kind == "brain" else None
    if mask is None:
        mask = body_mask(small[None], _BODY_LEVEL)
    return enlarged(mask.astype(np.float32), image.shape) > 0.5


def _brain_in(image: np.ndarray, spacing: np.ndarray) -> np.ndarray | None:
    """Returns the thick masses of tissue that the dark skull parts from the scalp, and the cisterns between them."""
    smooth = ndimage.gaussian_filter(image, _NOISE_MM / spacing)  # or every dark speck would be eroded to a cave
    # Otsu's threshold can lie within the brain's own intensities, where there is little air.
    tissue = smooth > _SKULL_LEVEL * np.median(smooth[tissue_in(smooth)])
    if tissue.all():
        return None
    components, counts = connected_components(ndimage.distance_transform_edt(tissue, spacing) > _SCALP_MM)
    if not len(counts):
        return None
    cores = np.append(False, counts > _LEAST_LOBE * counts.max())[components]
    # A closing takes in the arteries, which run in the fluid between the lobes. The padding keeps it off the edges.
    margins = np.where(np.array(image.shape) > 1, np.ceil(_CISTERN_MM / spacing).astype(int), 0)
    reach = ndimage.distance_transform_edt(~np.pad(cores, np.c_[margins, margins], "edge"), spacing)
    near = reach <= _SCALP_MM + _MARGIN_MM + _CISTERN_MM
    closed = near if near.all() else ndimage.distance_transform_edt(near, spacing) > _CISTERN_MM
    closed = closed[tuple(slice(margin, margin + size) for margin, size in zip(margins, image.shape, strict=True))]
    return np.array([ndimage.binary_fill_holes(plane) for plane in closed])


def peak_level(image: np.ndarray) -> float:
    """Returns the share of the scan's height with the most bright voxels: in angiography, the circle of Willis."""
    counts = (image > np.percentile(image[:, ::2, ::2], 99.5)).sum(axis=(1, 2)).astype(float)
    levels, smooth = (np.arange(len(counts)) + 0.5) / len(counts), ndimage.gaussian_filter1d(counts, len(counts) / 30)
    smooth[(levels < _PEAK_RANGE[0]) | (levels > _PEAK_RANGE[1])] = 0
    return float(levels[smooth.argmax()]) if smooth.any() else 0.5
