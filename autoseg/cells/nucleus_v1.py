"""The nucleus as classifiers of format version 1 find it, to centre their `--crop` window.

Their weights were learnt from these windows, so this is part of their stored format and must not change.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from skimage import color

_CLUSTERS, _ROUNDS, _SAMPLES = 12, 20, 20_000
_SMOOTHING = 0.8  # pixels
_ERODED = (0.015, 0.05, 0.12)  # of the image's shorter side
_LEAST_NUCLEUS = 0.002  # of the image
_LEAST_CELL = 1.1  # times its nucleus
_VISIBLE, _LEAST_DARKER = 2, 10  # of 100 in lightness


def find_nucleus(rgb: np.ndarray) -> np.ndarray:
    """Returns the mask of the nucleus, which is empty if there is none."""
    mask = np.zeros(rgb.shape[:2], bool)
    if min(mask.shape) < 8 or not np.ptp(rgb, axis=(0, 1)).any():
        return mask
    lab = color.rgb2lab(ndimage.gaussian_filter(rgb / 255, (_SMOOTHING, _SMOOTHING, 0)))
    ranks = _cluster(lab)
    levels = [ndimage.binary_fill_holes(ranks <= rank) for rank in np.unique(ranks)[:-1]]
    slope = np.array(np.gradient(ndimage.gaussian_filter(lab[..., 0], 1)))
    parts = [part for level in levels for part in _components(level)]
    if not (parts := sorted(parts, key=lambda part: -_likeness_to_a_nucleus(part, slope))):
        return mask
    # A round cell is like a nucleus too, but for the nucleus within it.
    nucleus = next((part for part in parts[1:] if _lies_darkly_in(part, parts[0], lab[..., 0], slope)), parts[0])
    around = ndimage.binary_dilation(nucleus, iterations=5) & ~nucleus
    if not around.any() or np.median(lab[around, 0]) - np.median(lab[nucleus, 0]) < _VISIBLE:
        return mask
    return nucleus


def _cluster(lab: np.ndarray) -> np.ndarray:
    """Returns each pixel's k-means cluster, numbered by lightness."""
    pixels = lab.reshape(-1, 3)
    sample = pixels[:: math.ceil(len(pixels) / _SAMPLES)]
    lightness = np.linspace(np.percentile(sample[:, 0], 0.1), np.percentile(sample[:, 0], 99.9), _CLUSTERS)
    centres = np.column_stack([lightness, np.tile(sample[:, 1:].mean(axis=0), (_CLUSTERS, 1))])

    def nearest(points: np.ndarray) -> np.ndarray:
        return ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)

    weights = np.array([1, 0.5, 0.5])  # the stains' hues vary within a part more than their darkness does
    pixels, sample, centres = pixels * weights, sample * weights, centres * weights
    for _ in range(_ROUNDS):
        owners = nearest(sample)
        for number in np.unique(owners):
            centres[number] = sample[owners == number].mean(axis=0)
    return centres[:, 0].argsort().argsort()[nearest(pixels)].reshape(lab.shape[:2])


def _components(level: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the cores that erosion leaves, each reconstructed within the level."""
    depth = ndimage.distance_transform_edt(np.pad(level, 1))[1:-1, 1:-1]
    for share in _ERODED:
        radius = max(share * min(level.shape), 1.5)
        cores, count = ndimage.label(depth > radius)
        for number in np.argsort(-np.bincount(cores.ravel(), minlength=count + 1)[1:])[:6] + 1:
            part = level & (ndimage.distance_transform_edt(cores != number) <= radius + 1)
            if part.mean() > _LEAST_NUCLEUS:
                yield part


def _sharpness(part: np.ndarray, slope: np.ndarray, counted: np.ndarray | None = None) -> float:
    """Returns how fast the image brightens outwards along the outline. The image's edge counts as flat."""
    inward = np.array(np.gradient(ndimage.gaussian_filter(part.astype(float), 1)))
    outline = ndimage.binary_dilation(part) & ~ndimage.binary_erosion(part)
    rises = -(inward * slope).sum(axis=0) / (np.hypot(*inward) + 1e-3)
    rises = np.clip(rises if counted is None else rises * counted, 0, None)[outline]
    return float(np.sqrt(rises).mean() ** 2)


def _likeness_to_a_nucleus(part: np.ndarray, slope: np.ndarray) -> float:
    """Returns a score that is high for what is sharp all round, elliptic, central and no speck."""
    points = np.argwhere(part)
    centre, spread = points.mean(axis=0), np.cov(points.T) + np.eye(2) / 12
    inside = np.einsum("ni,ij,nj->n", points - centre, np.linalg.inv(spread), points - centre) <= 4
    fit = inside.sum() / (4 * np.pi * np.linalg.det(spread) ** 0.5 + (~inside).sum())
    off_centre = float(np.linalg.norm(centre / part.shape - 0.5))
    return _sharpness(part, slope) * fit**6 * math.exp(-((off_centre / 0.35) ** 2)) * len(points) ** 0.2


def _lies_darkly_in(inner: np.ndarray, outer: np.ndarray, lightness: np.ndarray, slope: np.ndarray) -> bool:
    """Returns whether it stands out from the rest of `outer` about as much as that does from its surroundings."""
    if not 0.01 < inner.sum() / outer.sum() < 1 / _LEAST_CELL or outer[inner].mean() < 0.98 or outer.all():
        return False
    around = ndimage.binary_dilation(outer, iterations=5) & ~outer
    dark, middle, light = (np.median(lightness[part]) for part in (inner, outer & ~inner, around))
    inner_sharpness = _sharpness(inner, slope, ndimage.binary_erosion(outer, iterations=3))
    return bool(
        middle - dark > max((light - middle) / 2, _LEAST_DARKER) and inner_sharpness > _sharpness(outer, slope) / 2
    )
