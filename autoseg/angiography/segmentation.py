"""Bright vessels in an angiogram: the histogram's brightest class, where it is shaped like them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, signal

from autoseg.angiography.mixture import class_densities, fit
from autoseg.angiography.shapes import vessels_among
from autoseg.images.components import connected_components
from autoseg.images.correction import enlarged, shrunk, tissue_in

_BINS = 400
_MOST_SHARE = 0.08  # of the voxels: a larger class is a tissue
_LEAST_SHARE, _SURE = 2e-4, 5  # so many must lie that many of the tissue's deviations above it
_CLEAR_CONTRAST = 7.0  # in those deviations: under it, the noise is smoothed
_SMOOTHING = 0.7  # voxels
# A vessel blurs into its neighbours, so it ends where its contrast has fallen to this share. At a half, an aneurysm
# loses its side to the brighter artery next to it.
_WALL = 0.4
_LEAST_VOXELS = 30  # of a connected component, and at least a two hundredth of the largest
_DEGREE, _SIDE = 4, 40


@dataclass(frozen=True)
class Classes:
    """`densities` are (class, bin), darkest first. `threshold` is None where there is no bright class."""

    intensities: np.ndarray
    histogram: np.ndarray
    densities: np.ndarray
    tissue: float
    contrast: float
    threshold: float | None


def segment_vessels(image: np.ndarray, spacing: Sequence[float]) -> tuple[np.ndarray, Classes | None]:
    """Returns the mask, and the classes unless the image is blank. Exact zeros count as outside the scan."""
    empty, sample = np.zeros(image.shape, np.uint8), _sample_of(image)
    scanned = image[sample] != 0
    if scanned.mean() < _MOST_SHARE:  # all else is zero, so that is the dark class
        scanned[:] = True
    if not np.ptp(image[sample][scanned]):
        return empty, None
    flat = image / _bias_field(image)
    classes = _classify(flat[sample][scanned])
    if classes.threshold is None or classes.contrast < _CLEAR_CONTRAST:
        flat = ndimage.gaussian_filter(flat, _SMOOTHING * min(spacing) / np.array(spacing), truncate=3)
        classes = _classify(flat[sample][scanned])
    if classes.threshold is None:
        return empty, classes
    bright = flat > classes.threshold
    flat -= classes.tissue
    bright[bright] = flat[bright] > _WALL * ndimage.maximum_filter(flat, 5)[bright]
    components, counts = connected_components(vessels_among(bright, flat, spacing))
    kept = np.append(False, counts >= max(_LEAST_VOXELS, counts.max(initial=0) / 200))
    return kept[components].view(np.uint8), classes


def _sample_of(image: np.ndarray) -> tuple[slice, ...]:
    return slice(None), *[slice(None, None, 1 + image.size // 2**24)] * 2


def _bias_field(image: np.ndarray) -> np.ndarray:
    """Returns the coil's gain: a polynomial through the tissue's log intensities, fitted without outliers."""
    small = shrunk(image, _SIDE)
    tissue = ndimage.minimum_filter(tissue_in(small) & (small > 0), 3)
    if tissue.mean() < 0.05:  # no tissue stands out from the rest, so all of it is one
        tissue = small > 0
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in small.shape), indexing="ij")
    powers = [p for p in itertools.product(range(_DEGREE + 1), repeat=3) if sum(p) <= _DEGREE]
    terms = np.stack([axes[0] ** a * axes[1] ** b * axes[2] ** c for a, b, c in powers], axis=-1)
    if tissue.sum() < 4 * len(powers):
        return np.ones((1, 1, 1), np.float32)
    rows, values = terms[tissue], np.log(small[tissue])
    used = values <= np.percentile(values, 95)
    for _ in range(5):
        weights = np.linalg.lstsq(rows[used], values[used], rcond=1e-6)[0]
        used = np.abs(off := values - rows @ weights) <= 3 * np.median(np.abs(off)) + 1e-6
    fitted = terms @ weights
    field = np.clip(fitted, fitted[tissue].min(), fitted[tissue].max()) - np.median(fitted[tissue])
    return enlarged(np.exp(field).astype(np.float32), image.shape)


def _classify(values: np.ndarray) -> Classes:
    """Fits air, fluid, tissue and vessels. The last is bounded, or it would drift down to help fit the others."""
    low, top = np.percentile(values, (0.01, 99.999))
    counts, edges = np.histogram(np.minimum(values, top), _BINS, (low, top + 1e-6 * (abs(top) + 1)))
    histogram, intensities, bins = counts / counts.sum(), (edges[:-1] + edges[1:]) / 2, np.arange(_BINS)
    mode, deviation = _tissue_peak(histogram)
    floor, ceiling = mode + 3 * deviation, mode + _SURE * deviation
    dark = np.searchsorted(histogram.cumsum(), 0.05)
    dominant = fit(
        histogram,
        means=np.array([dark, (dark + mode) / 2, mode, (floor + _BINS) / 2]),
        deviations=np.array([deviation, deviation, deviation, _BINS / 6]),
        rounds=100,
        allowed=np.array([bins <= mode, bins <= mode, bins <= ceiling, bins > floor]),
    )
    densities, beyond = class_densities(histogram, dominant), histogram * (bins > ceiling)
    contrast = float((beyond @ bins / beyond.sum() - mode) / deviation) if beyond.any() else 0
    wins = np.flatnonzero((densities[3] > densities[:3].sum(axis=0)) & (bins > floor))
    found = len(wins) and beyond.sum() > (_LEAST_SHARE if contrast < _CLEAR_CONTRAST else _LEAST_SHARE / 10)
    merged = np.array([densities[0] + densities[1], *densities[2:]])
    threshold = float(edges[wins[0]]) if found else None
    return Classes(intensities, histogram, merged, float(intensities[mode]), contrast, threshold)


def _tissue_peak(histogram: np.ndarray) -> tuple[int, float]:
    """Returns the bin and the deviation of the brightest peak that is too large to be vessels or fat."""
    smooth = np.pad(ndimage.gaussian_filter1d(histogram, 2), 1)
    peaks = signal.find_peaks(smooth, prominence=0.1 * smooth + 1e-9)[0]
    widths = np.array([max(int(np.argmax(smooth[peak:] < smooth[peak] / 2)) - 0.5, 1) / 1.177 for peak in peaks])
    shares = smooth[peaks] * widths * math.tau**0.5
    # The two largest are air and tissue. Fat is brighter than both, and far less.
    large = np.flatnonzero(shares > max(_MOST_SHARE, np.sort(shares)[-2:][0] / 2))
    chosen = large[-1] if len(large) else 0
    return int(peaks[chosen]) - 1, float(widths[chosen])
