"""A picture of a mask on its scan."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo
from scipy import ndimage

from autoseg.core.colours import colour_of
from autoseg.core.volume import Grid, Stack, Volume
from autoseg.io.dicom.series import Series
from autoseg.plans.labels import values_in

_PANEL = 360  # the longest side of a plane, in pixels
_LINE = 20  # the height of a line of text


@dataclass(frozen=True)
class View:
    """Canonical arrays. `image` is (channel, z, y, x)."""

    grid: Grid
    image: np.ndarray | None
    mask: np.ndarray
    reference: np.ndarray | None = None
    is_picture: bool = False
    is_placed: bool = True  # whether its left and right are known

    @staticmethod
    def of(scan: Volume, mask: np.ndarray, reference: np.ndarray | None = None) -> "View":
        unplaced = isinstance(scan.header, Stack) or (
            isinstance(scan.header, Series) and not scan.header.planes[0].placed
        )
        return View(scan.grid, scan.data, mask, reference, scan.is_picture, not unplaced)


def draw_overlay(
    view: View,
    values: Sequence[int] = (),
    patch_mm: Sequence[float] = (),
    *,
    title: str = "",
    names: Mapping[int, str] | None = None,
) -> bytes:
    """A PNG of the axial, coronal and sagittal planes at true scale, as radiologists view them.

    The planes are those where the mask is most wrong, or else has the most labels. The mask is filled, and the
    reference outlined. `values` are all labels in their order, for the colours. `patch_mm` is a box to draw.
    With `names`, a legend below has the `title` and the labels that the masks hold.
    """
    grid, masks = view.grid, [view.mask] if view.reference is None else [view.mask, view.reference]
    found = sorted({value for mask in masks for value in values_in(mask)})
    order = [*values, *(value for value in found if value not in values)]
    extent = np.multiply(grid.shape, grid.spacing)
    axes = [grid.shape.index(1)] if 1 in grid.shape else [0, 1, 2]
    scale = _PANEL * (1.5 if axes[1:] == [] else 1) / extent[np.array(grid.shape) > 1].max(initial=1e-9)

    def panel_of(axis: int) -> Image.Image:
        level, others = _level(masks, axis), [a for a in range(3) if a != axis]
        height, width = (int(np.clip(round(extent[a] * scale), 1, 2 * _PANEL)) for a in others)
        size = width, height

        def plane(array: np.ndarray, smooth: bool) -> np.ndarray:
            pixels = array[(slice(None),) * axis + (level,)].astype(np.float32 if smooth else np.int32)
            picture = Image.fromarray(np.ascontiguousarray(pixels if view.is_picture else pixels[::-1, ::-1]))
            return np.asarray(picture.resize(size, Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST))

        pixels = np.full((*size[::-1], 3), 40.0)
        if view.image is not None:
            shown = view.image if view.is_picture and len(view.image) == 3 else view.image[:1]
            low, high = (0, 255) if len(shown) == 3 and shown.dtype == np.uint8 else _window(shown)
            pixels[:] = 255 * np.clip((np.stack([plane(c, True) for c in shown], -1) - low) / (high - low), 0, 1)
        filled, outlined = (plane(mask, False) for mask in (masks[0], masks[-1]))
        for value in found:
            colour = np.array(colour_of(order.index(value)))
            pixels[filled == value] = 0.65 * pixels[filled == value] + 0.35 * colour
            pixels[(inside := outlined == value) & ~ndimage.binary_erosion(inside)] = colour
        panel = Image.fromarray(pixels.astype(np.uint8))
        if patch_mm:
            half, middle = np.array([patch_mm[a] * scale / 2 for a in reversed(others)]), np.array(size) / 2
            corners = (*np.maximum(middle - half, 0), *np.minimum(middle + half, np.array(size) - 1))
            ImageDraw.Draw(panel).rectangle(corners, outline="white", width=2)
        if view.is_placed and not view.is_picture:
            left, right = "AP" if axis == 2 else "RL"
            for text, x, anchor in ((left, 4, "lm"), (right, width - 4, "rm")):
                ImageDraw.Draw(panel).text(
                    (x, height / 2), text, "white", _font(), anchor, stroke_width=1, stroke_fill="black"
                )
        return panel

    panels = list(map(panel_of, axes))
    sheet = Image.new("RGB", (sum(p.width + 4 for p in panels) - 4, max(p.height for p in panels)))
    for number, panel in enumerate(panels):
        sheet.paste(panel, (sum(p.width + 4 for p in panels[:number]), (sheet.height - panel.height) // 2))
    notes = PngInfo()
    if names is not None:
        entries = {names.get(value, str(value)): colour_of(order.index(value)) for value in found}
        sheet = _with_legend(sheet, title, entries)
        notes.add_text("Title", title)
        notes.add_text("Description", ", ".join(entries))
    sheet.save(file := io.BytesIO(), "PNG", pnginfo=notes)
    return file.getvalue()


def _font() -> Any:
    return ImageFont.load_default(_LINE - 6)


def _with_legend(sheet: Image.Image, title: str, colours: Mapping[str, Sequence[int]]) -> Image.Image:
    """Returns the sheet above a line with the title, and lines with each label's colour and name."""
    font, places, x, y = _font(), [], 4.0, sheet.height + _LINE
    width = max(sheet.width, *(round(font.getlength(text)) + 2 * _LINE for text in (title, *colours)))
    for name in colours:
        length = font.getlength(name) + 1.5 * _LINE
        x, y = (4, y + _LINE) if x + length > width else (x, y)
        places.append((x, y))
        x += length
    whole = Image.new("RGB", (width, y + _LINE + 4))
    whole.paste(sheet)
    pen = ImageDraw.Draw(whole)
    pen.text((4, sheet.height + 2), title, "white", font)
    for (x, y), (name, colour) in zip(places, colours.items(), strict=True):
        pen.rectangle((x, y + 4, x + _LINE - 8, y + _LINE - 4), tuple(colour))
        pen.text((x + _LINE - 2, y + 1), name, "white", font)
    return whole


def _level(masks: Sequence[np.ndarray], axis: int) -> int:
    others = tuple(a for a in range(3) if a != axis)
    if (wrong := np.count_nonzero(masks[0] != masks[-1], others)).any():
        return int(wrong.argmax())
    planes = np.moveaxis(masks[0], axis, 0)
    areas = [np.sqrt(np.unique(plane[plane > 0], return_counts=True)[1]).sum() for plane in planes]
    return int(np.argmax(areas)) if any(areas) else len(planes) // 2


def _window(image: np.ndarray) -> tuple[float, float]:
    """Returns the grey window: that of soft tissue for CT, whose air and bone would take all the range."""
    sparse = image[(slice(None), *(slice(None, None, 1 + size // 64) for size in image.shape[1:]))]
    low, high = np.percentile(sparse, (0.5, 99.5)).tolist()
    return (-200, 300) if -3100 < low < -800 and 100 < high < 4000 else (low, max(high, low + 1e-8))


def draw_heat(image: np.ndarray, maps: Sequence[np.ndarray], *, is_picture: bool) -> bytes:
    """A PNG of a slice, and then of each map on it, from blue at its least to red at its most."""

    def scaled(values: np.ndarray) -> np.ndarray:
        return ((values - values.min()) / max(np.ptp(values), 1e-12))[..., None]

    grey = scaled(image).repeat(3, -1)
    panels = [grey, *(0.45 * grey + 0.55 * (scaled(heat) * (1, 0.2, -1) + (0, 0.1, 1)) for heat in maps)]
    pixels = np.concatenate([panel if is_picture else panel[::-1, ::-1] for panel in panels], axis=1)
    picture = Image.fromarray((255 * pixels).astype(np.uint8))
    size = 3 * _PANEL, max(1, round(3 * _PANEL * picture.height / picture.width))
    picture.resize(size, Image.Resampling.BILINEAR).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
