"""A cell's nucleus and cytoplasm without labels: k-means on the colours, morphology, and then an outline on the edges.

Three clusters alone fail where the nucleus is a hundredth of the image, or the background is missing. So there are
more. They are merged darkest first, and the connected components of every merge are candidates.
"""

import math

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.cluster import vq
from skimage import color, draw, measure

from autoseg.cells.outlines import Ellipses, colours_at, trace

CYTOPLASM, NUCLEUS = 1, 2
_CLUSTERS = 12
_COARSE_SIDE, _FINE_SIDE = 72, 256  # pixels, for the clusters and for the nucleus's outline
_SMOOTHING = 0.8  # pixels
_ERODED = (0.015, 0.05, 0.12)  # of the image's shorter side
_LARGEST = 5  # components of each erosion
_LEAST_NUCLEUS = 0.001  # of the image
_LEAST_CELL = 1.1  # times its nucleus
_VISIBLE = 2  # of 100 in lightness


def segment_cell(rgb: np.ndarray) -> np.ndarray:
    """Returns the mask of the image's main cell: 0 for background, `CYTOPLASM` and `NUCLEUS`."""
    mask = np.zeros(rgb.shape[:2], np.uint8)
    if min(mask.shape) < 8 or not np.ptp(rgb, axis=(0, 1)).any():
        return mask
    coarse, fine = _colours(rgb, _COARSE_SIDE), _colours(rgb, _FINE_SIDE)
    depths = _levels(coarse)
    if (ellipses := _candidates(depths)) is None:
        return mask
    ellipses = Ellipses.through(_rescaled(ellipses.points(np.ones(1))[:, :, 0], coarse, fine))
    outlines, _ = trace(fine, ellipses)
    outlines, edges = trace(fine, Ellipses.through(outlines))  # again, now that the rays start in the middle
    if not (likeness := _likeness_to_a_nucleus(fine, outlines, edges)).any():
        return mask
    outline = outlines[likeness.argmax()]
    if not (nucleus := draw.polygon2mask(mask.shape, _rescaled(outline, fine, mask))).any():
        return mask
    cell = _cell_around(draw.polygon2mask(coarse.shape[:2], _rescaled(outline, fine, coarse)), depths, coarse[..., 0])
    cell = np.asarray(Image.fromarray(cell.astype(np.float32)).resize(list(mask.T.shape), Image.Resampling.BILINEAR))
    mask[cell > 0.5] = CYTOPLASM
    mask[nucleus] = NUCLEUS
    return mask


def _colours(rgb: np.ndarray, side: int) -> np.ndarray:
    """Returns the smoothed image in CIELAB, with at most `side` squared pixels."""
    zoom = min(1, side / math.sqrt(rgb.shape[0] * rgb.shape[1]))
    size = [max(2, round(length * zoom)) for length in rgb.shape[1::-1]]
    small = np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling.BOX)) / np.float32(255)
    lab = color.rgb2lab(ndimage.gaussian_filter(small, _SMOOTHING * zoom, axes=(0, 1)))
    return lab * np.array([1, 0.5, 0.5], np.float32)  # the stains' hues vary within a part more than their darkness


def _rescaled(points: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns points of one image in the pixels of another with the same outer edges."""
    return (points + 0.5) * np.divide(target.shape[:2], source.shape[:2]) - 0.5


def _levels(lab: np.ndarray) -> list[np.ndarray]:
    """Returns each pixel's depth in the darkest cluster, in the darkest two, and so on, with their holes filled."""
    pixels = lab.reshape(-1, 3)
    # The centres start evenly spread, so that a small nucleus gets one.
    darkest, lightest = np.percentile(pixels[:, 0], (0.1, 99.9))
    lightness = np.linspace(darkest, lightest, _CLUSTERS)
    centres = np.column_stack([lightness, np.tile(pixels[:, 1:].mean(axis=0), (_CLUSTERS, 1))]).astype(np.float32)
    centres, _ = vq.kmeans(pixels[::2], centres, thresh=0.01)
    ranks = vq.vq(pixels, centres[centres[:, 0].argsort()])[0].reshape(lab.shape[:2])
    levels = (ndimage.binary_fill_holes(ranks <= rank) for rank in range(len(centres) - 1))
    return [ndimage.distance_transform_edt(np.pad(level, 1))[1:-1, 1:-1] for level in levels]


def _candidates(depths: list[np.ndarray]) -> Ellipses | None:
    """Returns an ellipse for each component that erosion parts from what it only touches, at its size before that."""
    found = {}
    for depth in depths:
        for eroded in np.multiply(_ERODED, min(depth.shape)):
            cores, _ = ndimage.label(depth > eroded)
            for number in np.argsort(-np.bincount(cores.ravel())[1:])[:_LARGEST] + 1:
                points = np.argwhere(cores == number)
                offsets = points - (centre := points.mean(axis=0))
                covariance = offsets.T @ offsets / len(points) + np.eye(2) / 12
                radius = 2 * np.linalg.det(covariance) ** 0.25 + eroded
                if math.pi * radius**2 > _LEAST_NUCLEUS * depth.size:
                    # Of those that are alike in size and place, one is enough.
                    size = round(4 * math.log(radius)) / 4
                    found[size, *np.rint(3 * centre / math.exp(size))] = centre, covariance, max(eroded - 0.5, 0)
    return Ellipses.of(*map(np.array, zip(*found.values(), strict=True))) if found else None


def _likeness_to_a_nucleus(lab: np.ndarray, outlines: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Returns scores that are high for what is sharp all round, even inside, central, and neither a speck nor the cell.

    What is no darker than its surroundings scores 0.
    """
    ellipses = Ellipses.through(outlines)
    centres = ellipses.centres[:, None, None]
    inside, around = (
        colours_at(lab, centres + (outlines[:, :, None] - centres) * np.c_[radii])[..., 0].reshape(len(outlines), -1)
        for radii in ([0.2, 0.4, 0.6, 0.8], [1.2, 1.4])
    )
    sharpness = (np.percentile(edges, 20, axis=1) + 0.05) / (inside.std(axis=1) + 1)
    share = math.pi * np.linalg.det(ellipses.axes) / lab[..., 0].size
    off_centre = np.linalg.norm(ellipses.centres / lab.shape[:2] - 0.5, axis=1)
    scores = sharpness * share**0.2 * np.exp(-3 * share**2 - 4.5 * off_centre**2)
    return np.where(np.median(around, axis=1) - np.median(inside, axis=1) > _VISIBLE, scores, 0)


def _cell_around(nucleus: np.ndarray, depths: list[np.ndarray], lightness: np.ndarray) -> np.ndarray:
    """Returns the large, sharply outlined component that holds the nucleus, or the whole image if there is none."""
    slope = np.array(np.gradient(ndimage.gaussian_filter(lightness, 0.7))) * ~ndimage.maximum_filter(nucleus, 5)
    best, cell = 0.0, np.ones_like(nucleus)
    for depth in depths:
        cores, _ = ndimage.label((depth > 1.5) | nucleus)
        component = ndimage.maximum_filter(cores == cores[nucleus].max(initial=0), 3) & (depth > 0) | nucleus
        if (area := component.sum()) > _LEAST_CELL * nucleus.sum() > 0:
            # How fast the image brightens outwards along the outline. The image's edge counts as flat.
            inward = np.array(np.gradient(ndimage.uniform_filter(component.astype(np.float32), 3)))
            border = component & ~ndimage.minimum_filter(component, 3, mode="constant")
            rises = -(inward * slope).sum(axis=0)[border] / (np.hypot(*inward)[border] + 1e-3)
            if (score := np.sqrt(rises.clip(0)).mean() ** 2 * area) > best:
                best, cell = score, component
    return cell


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
