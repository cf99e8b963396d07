"""A picture of a mask on its scan."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image

from autoseg.images.volume import Volume
from autoseg.storage.files import atomic

_PANEL_HEIGHT = 320


def save_overlay(scan: Volume, mask: np.ndarray, path: Path) -> None:
    """Axial, coronal and sagittal planes with the most labels, at true scale, as radiologists view them."""
    low, high = np.percentile(scan.data[0], (0.5, 99.5))
    values = [value for value in np.unique(mask) if value]
    panels = []
    for axis in range(1 if scan.is_picture else 3):
        others = tuple(a for a in range(3) if a != axis)
        areas = (np.sqrt((mask == value).sum(others)) for value in values)
        index = int(np.argmax(sum(areas))) if values else mask.shape[axis] // 2
        grey = np.clip((scan.data[0].take(index, axis) - low) / max(high - low, 1e-8), 0, 1)
        pixels = np.repeat(grey[..., None], 3, axis=-1)
        for number, value in enumerate(values):
            inside = mask.take(index, axis) == value
            pixels[inside] = 0.55 * pixels[inside] + 0.45 * np.array(colorsys.hsv_to_rgb(number * 0.382 % 1, 1, 1))
        height, width = (mask.shape[a] * scan.grid.spacing[a] for a in others)
        panel = Image.fromarray((255 * (pixels if scan.is_picture else pixels[::-1, ::-1])).astype(np.uint8))
        size = (max(1, round(_PANEL_HEIGHT * width / height)), _PANEL_HEIGHT)
        panels.append(np.asarray(panel.resize(size, Image.Resampling.BILINEAR)))
    with atomic(path) as partial:
        Image.fromarray(np.concatenate(panels, axis=1)).save(partial)
