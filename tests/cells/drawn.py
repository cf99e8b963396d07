"""Drawn Pap images of single cells."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage


def draw_cell(seed, ratio=None):
    """The image and its mask. `ratio` is the nucleus's share of the cell. Stain, shape, grain and debris vary."""
    rng = np.random.default_rng(seed)
    shape, ratio = rng.integers(80, 200, 2), ratio or np.exp(rng.uniform(np.log(0.03), np.log(0.55)))
    y, x = (np.indices(shape) - shape[:, None, None] / 2) / shape[:, None, None]

    def blob(radius, centre=(0, 0), wobble=0.03):
        angle, phases = np.arctan2(y - centre[0], x - centre[1]), rng.uniform(0, 7, 3)
        outline = 1 + wobble * sum(np.sin(n * angle + phase) for n, phase in enumerate(phases, 2))
        return np.hypot(y - centre[0], x - centre[1]) < radius * outline

    nucleus = blob(0.4 * ratio**0.5, rng.uniform(-0.2, 0.2, 2) * (0.75 - ratio**0.5))
    mask = np.where(nucleus, 2, blob(0.4, wobble=0.05 * (seed % 3 > 0)))
    cytoplasm = [(150, 185, 200), (220, 160, 185)][seed % 2]
    colours = np.array([(238, 228, 236), cytoplasm, (85, 60, 125)]) + rng.uniform(-15, 15, (3, 3))
    image = colours[mask]
    image[blob(0.04, rng.choice((-0.45, 0.45), 2)) & (mask == 0)] = 70, 40, 80
    image += (ndimage.gaussian_filter(rng.normal(0, 40, shape), 2) * (mask > 0))[..., None]
    image = ndimage.gaussian_filter(image, (0.8, 0.8, 0)) + rng.normal(0, 4, image.shape)
    return np.clip(image, 0, 255).astype(np.uint8), mask


def herlev_like(root, counts=(12, 6, 6)):
    """Slides of two cells, with the masks beside them."""
    ratios = {"normal_intermediate": 0.04, "light_dysplastic": 0.2, "carcinoma_in_situ": 0.55}
    for kind, ((name, ratio), count) in enumerate(zip(ratios.items(), counts, strict=True)):
        Path(root, name).mkdir(parents=True)
        for number in range(count):
            image, mask = draw_cell(100 * kind + number, ratio)
            stem = Path(root, name, f"15{kind}-16{number // 2}-00{number % 2}")
            Image.fromarray(image).save(f"{stem}.BMP")
            Image.fromarray(mask.astype(np.uint8) * 100).save(f"{stem}-d.bmp")
    return root
