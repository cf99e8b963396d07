"""A cell's nucleus and cytoplasm without labels: k-means on the colours, then morphology.

Three clusters alone fail where the nucleus is a hundredth of the image, or the background is missing. So there are
more, and they are merged, darkest first, into the three parts whose borders are the sharpest.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from scipy.cluster import vq
from skimage import color, measure

CYTOPLASM, NUCLEUS = 1, 2
_CLUSTERS, _SAMPLES = 12, 20_000
_SMOOTHING = 0.8  # pixels
_ERODED = (0.015, 0.05, 0.12)  # of the image's shorter side
_LEAST_NUCLEUS = 0.002  # of the image
_LEAST_CELL = 1.1  # times its nucleus
_VISIBLE, _LEAST_DARKER = 2, 10  # of 100 in lightness


def segment_cell(rgb: np.ndarray) -> np.ndarray:
    """Returns the mask of the image's main cell: 0 for background, `CYTOPLASM` and `NUCLEUS`."""
    mask = np.zeros(rgb.shape[:2], np.uint8)
    if min(mask.shape) < 8 or not np.ptp(rgb, axis=(0, 1)).any():
        return mask
    lab = color.rgb2lab(ndimage.gaussian_filter(rgb / 255, (_SMOOTHING, _SMOOTHING, 0)))
    ranks = _cluster(lab)
    levels = [ndimage.binary_fill_holes(ranks <= rank) for rank in np.unique(ranks)[:-1]]
    slope = np.array(np.gradient(ndimage.gaussian_filter(lab[..., 0], 1)))
    components = [component for level in levels for component in _components(level, _ERODED)]
    if not (components := sorted(components, key=lambda component: -_likeness_to_a_nucleus(component, slope))):
        return mask
    # A round cell is like a nucleus too, but for the nucleus within it.
    inner = (component for component in components[1:] if _lies_darkly_in(component, components[0], lab[..., 0], slope))
    nucleus = next(inner, components[0])
    around = ndimage.binary_dilation(nucleus, iterations=5) & ~nucleus
    if not around.any() or np.median(lab[around, 0]) - np.median(lab[nucleus, 0]) < _VISIBLE:
        return mask
    cells = (
        cell
        for level in levels
        for cell in _components(level | nucleus, _ERODED[:1])
        if cell[nucleus].mean() > 0.9 and cell.sum() > _LEAST_CELL * nucleus.sum()
    )
    outside = ~ndimage.binary_dilation(nucleus, iterations=3)
    cell = max(cells, key=lambda cell: _sharpness(cell, slope, outside) * cell.sum() ** 0.5, default=None)
    mask[slice(None) if cell is None else cell] = CYTOPLASM
    mask[nucleus] = NUCLEUS
    return mask


def _cluster(lab: np.ndarray) -> np.ndarray:
    """Returns each pixel's cluster, darkest first. The centres start evenly spread, so a small nucleus gets one."""
    pixels = lab.reshape(-1, 3) * (1, 0.5, 0.5)  # the stains' hues vary within a part more than their darkness does
    sample = pixels[:: math.ceil(len(pixels) / _SAMPLES)]
    lightness = np.linspace(np.percentile(sample[:, 0], 0.1), np.percentile(sample[:, 0], 99.9), _CLUSTERS)
    centres = np.column_stack([lightness, np.tile(sample[:, 1:].mean(axis=0), (_CLUSTERS, 1))])
    centres, _ = vq.kmeans(sample, centres, thresh=2e-3)
    return vq.vq(pixels, centres[centres[:, 0].argsort()])[0].reshape(lab.shape[:2])


def _components(level: np.ndarray, erosions: tuple[float, ...]) -> Iterator[np.ndarray]:
    """Yields the largest components that erosion parts from what they only touch, grown back within the level."""
    depth = ndimage.distance_transform_edt(np.pad(level, 1))[1:-1, 1:-1]
    for share in erosions:
        radius = max(share * min(level.shape), 1.5)
        cores, count = ndimage.label(depth > radius)
        for number in np.argsort(-np.bincount(cores.ravel(), minlength=count + 1)[1:])[:6] + 1:
            component = level & (ndimage.distance_transform_edt(cores != number) <= radius + 1)
            if component.mean() > _LEAST_NUCLEUS:
                yield component


def _sharpness(component: np.ndarray, slope: np.ndarray, counted: np.ndarray | None = None) -> float:
    """Returns how fast the image brightens outwards along the outline. The image's edge counts as flat."""
    inward = np.array(np.gradient(ndimage.gaussian_filter(component.astype(float), 1)))
    outline = ndimage.binary_dilation(component) & ~ndimage.binary_erosion(component)
    rises = -(inward * slope).sum(axis=0) / (np.hypot(*inward) + 1e-3)
    rises = np.clip(rises if counted is None else rises * counted, 0, None)[outline]
    return float(np.sqrt(rises).mean() ** 2)


def _likeness_to_a_nucleus(component: np.ndarray, slope: np.ndarray) -> float:
    """Returns a score that is high for what is sharp all round, elliptic, central and larger than a speck."""
    points = np.argwhere(component)
    centre, spread = points.mean(axis=0), np.cov(points.T) + np.eye(2) / 12
    inside = np.einsum("ni,ij,nj->n", points - centre, np.linalg.inv(spread), points - centre) <= 4
    fit = inside.sum() / (4 * np.pi * np.linalg.det(spread) ** 0.5 + (~inside).sum())
    off_centre = float(np.linalg.norm(centre / component.shape - 0.5))
    return _sharpness(component, slope) * fit**6 * math.exp(-((off_centre / 0.35) ** 2)) * len(points) ** 0.2


def _lies_darkly_in(inner: np.ndarray, outer: np.ndarray, lightness: np.ndarray, slope: np.ndarray) -> bool:
    """Returns whether `inner` stands out from `outer` about as much as that does from its surroundings."""
    if not 0.01 < inner.sum() / outer.sum() < 1 / _LEAST_CELL or outer[inner].mean() < 0.98 or outer.all():
        return False
    around = ndimage.binary_dilation(outer, iterations=5) & ~outer
    dark, middle, light = (np.median(lightness[part]) for part in (inner, outer & ~inner, around))
    sharp = _sharpness(inner, slope, ndimage.binary_erosion(outer, iterations=3))  # away from the outer's outline
    return bool(middle - dark > max((light - middle) / 2, _LEAST_DARKER) and sharp > _sharpness(outer, slope) / 2)


def measure_cell(mask: np.ndarray, pixel_size: float) -> dict[str, float | None]:
    """Returns the cell's measures in the unit of `pixel_size`. All are None if there is no nucleus."""
    names = "nucleus_area", "perimeter", "long_axis", "short_axis", "eccentricity", "circularity", "solidity"
    if not (regions := measure.regionprops((mask == NUCLEUS).view(np.uint8))):
        return dict.fromkeys((*names, "cell_area", "nucleus_to_cell"))
    nucleus, cell = regions[0], np.count_nonzero(mask)
    lengths = pixel_size * np.array([nucleus.perimeter_crofton, nucleus.axis_major_length, nucleus.axis_minor_length])
    shapes = nucleus.eccentricity, 4 * math.pi * nucleus.area / nucleus.perimeter_crofton**2, nucleus.solidity
    values = dict(zip(names, map(float, (nucleus.area * pixel_size**2, *lengths, *shapes)), strict=True))
    return {**values, "cell_area": cell * pixel_size**2, "nucleus_to_cell": float(nucleus.area / cell)}
