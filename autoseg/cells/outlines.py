"""Closed outlines that follow an image's edges, found by dynamic programming along rays. Many are traced at once."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

RAYS = 48
_ANGLES = np.arange(RAYS) * 2 * np.pi / RAYS
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_RADII = np.linspace(0.5, 1.5, 25)  # in units of the ellipse's radius along the ray
_BLUR = (0.7, 1.2)  # in rays, and in steps along them
_STIFFNESS = 0.15  # what a step in or out costs, as a share of the mean edge
_POWER = 0.5


@dataclass(frozen=True)
class Ellipses:
    """`centres` are (ellipse, 2) in pixels. `axes` are (ellipse, 2, 2), and take the unit circle to each ellipse."""

    centres: np.ndarray
    axes: np.ndarray

    @staticmethod
    def of(centres: np.ndarray, covariances: np.ndarray, margins: np.ndarray | float = 0) -> "Ellipses":
        """Returns the filled ellipses with those moments, wider all round by the margins."""
        variances, directions = np.linalg.eigh(covariances)
        radii = 2 * np.sqrt(np.maximum(variances, 0.1)) + np.reshape(margins, (-1, 1))
        return Ellipses(centres, directions * radii[:, None] @ directions.swapaxes(1, 2))

    @staticmethod
    def through(outlines: np.ndarray) -> "Ellipses":
        """Returns the ellipses that best follow outlines of (outline, ray, 2)."""
        centres = outlines.mean(axis=1)
        offsets = outlines - centres[:, None]
        return Ellipses.of(centres, offsets.swapaxes(1, 2) @ offsets / (2 * RAYS))

    def points(self, radii: np.ndarray) -> np.ndarray:
        """Returns (ellipse, ray, radius, 2), for radii that broadcast to (ellipse, ray, radius)."""
        return self.centres[:, None, None] + (_CIRCLE @ self.axes)[:, :, None] * radii[..., None]


def colours_at(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the colours of the pixels nearest to points of (..., 2)."""
    rows, columns = (np.rint(points[..., axis]).astype(int) for axis in (0, 1))
    pixels = np.ravel_multi_index((rows, columns), image.shape[:2], "clip")
    return image.reshape(-1, image.shape[2]).take(pixels, axis=0)


def trace(image: np.ndarray, ellipses: Ellipses) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sharpest smooth outline near each ellipse as (outline, ray, 2), and the edge's strength along it.

    An edge counts as far as its change of colour is the one from the ellipse's inside to its surroundings.
    """
    colours = colours_at(image, ellipses.points(_RADII))
    change = colours[:, :, _RADII > 1.1].mean(axis=(1, 2)) - colours[:, :, _RADII < 0.9].mean(axis=(1, 2))
    change /= np.linalg.norm(change, axis=1, keepdims=True) + 1e-6
    profiles = np.einsum("nrsc,nc->nrs", colours, change)
    edges = ndimage.gaussian_filter(profiles, _BLUR, order=(0, 1), mode=("wrap", "nearest"), axes=(1, 2)).clip(0)
    gains = edges**_POWER  # so that a faint edge all round beats a strong one on one side
    steps = _best_paths(gains / (gains.max(axis=2, keepdims=True).mean(axis=1, keepdims=True) + 1e-6))
    radii = ndimage.gaussian_filter1d(_RADII[steps], 1, axis=1, mode="wrap")
    return ellipses.points(radii[..., None])[:, :, 0], np.take_along_axis(edges, steps[..., None], 2)[..., 0]


def _best_paths(gains: np.ndarray) -> np.ndarray:
    """Returns the step on each ray of the path with the most gain. It goes round twice, so that its ends meet."""
    count, _, length = gains.shape
    totals, moves = np.full((count, length + 2), -np.inf, np.float32), []
    totals[:, 1:-1] = 0
    for ray in range(2 * RAYS):
        choices = np.array([totals[:, :-2] - _STIFFNESS, totals[:, 1:-1], totals[:, 2:] - _STIFFNESS])
        moves.append(choices.argmax(axis=0) - 1)
        totals[:, 1:-1] = choices.max(axis=0) + gains[:, ray % RAYS]
    step, path = totals[:, 1:-1].argmax(axis=1), np.empty((count, RAYS), int)
    for ray in range(2 * RAYS - 1, RAYS // 2 - 1, -1):
        path[:, ray % RAYS] = step
        step = step + moves[ray][np.arange(count), step]
    return path
