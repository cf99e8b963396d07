"""Generated angiograms: a branching tree in a head, with blur, a bias field and Rician noise."""

import numpy as np
from scipy import ndimage


def draw_tree(rng, shape, spacing):
    """Tubes that bend and fork by Murray's law, from 3.5 voxels in radius down to 1."""
    tree, extent, unit = np.zeros(shape, bool), np.multiply(shape, spacing), min(spacing)
    starts = extent * (0.5 + rng.uniform(-0.15, 0.15, (max(2, shape[0] // 64), 3)))
    branches = [(start, rng.normal(size=3), 3.5 * unit) for start in starts]
    while branches:
        point, direction, radius = branches.pop()
        for _ in range(int(rng.uniform(0.1, 0.2) * extent.mean() / unit)):
            direction = direction / np.linalg.norm(direction) + rng.normal(0, 0.12, 3)
            direction -= 0.6 * (point / extent - 0.5) * (np.linalg.norm(point / extent - 0.5) > 0.33)
            point = point + unit * direction / np.linalg.norm(direction)
            box = tuple(
                slice(max(int((p - radius) / s), 0), min(max(int((p + radius) / s) + 2, 0), n))
                for p, s, n in zip(point, spacing, shape, strict=True)
            )
            tree[box] |= (
                sum((axis * s - p) ** 2 for axis, s, p in zip(np.ogrid[box], spacing, point, strict=True)) < radius**2
            )
        if radius > 1.3 * unit:
            share = rng.uniform(0.3, 0.7)
            branches += [
                (point, direction + rng.normal(0, 0.7, 3), radius * own ** (1 / 3)) for own in (share, 1 - share)
            ]
    return tree


def angiogram(seed, shape=(96, 96, 64), *, vessels=True, scalp=False):
    """The image, the vessels and the affine. Contrast, noise, bias, blur and spacing vary with the seed."""
    rng = np.random.default_rng(seed)
    spacing = np.array([1, 1, rng.uniform(1, 1.5)]) * 200 / shape[0]
    axes = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in shape)]
    radius = np.sqrt(sum(axis.astype(np.float32) ** 2 for axis in axes))
    tree = draw_tree(rng, shape, spacing) & (radius < 0.78) & vessels

    def smooth(side):
        small = ndimage.zoom(rng.normal(size=(side,) * 3), 32 / side, order=3).astype(np.float32)
        return ndimage.zoom(small, np.divide(shape, 32), order=1)

    image = (radius < 0.82) * (100 + 5 * smooth(12))
    image[radius < 0.15] = 45  # fluid
    image[(radius > 0.9) & (radius < 0.95) & scalp] = 220
    image[tree] = rng.uniform(190, 350) * (1 + 0.08 * smooth(6)[tree])
    image = ndimage.gaussian_filter(image, rng.uniform(0.3, 0.8)) * np.exp(rng.uniform(0.05, 0.2) * smooth(3))
    noise = rng.uniform(6, 22) * rng.standard_normal((2, *shape), np.float32)
    return np.hypot(image + noise[0], noise[1]).astype(np.int16), tree, np.diag([*spacing, 1])
