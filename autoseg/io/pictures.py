"""2D pictures, as volumes of one slice with a spacing of 1."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from autoseg.core.errors import AutosegError
from autoseg.core.limits import COLOUR
from autoseg.core.volume import Grid, Opened, Volume

_GREY_MODES = ("1", "L", "I", "F", "I;16", "I;16L", "I;16B")


def open_file(path: Path, *, mask: bool) -> Opened:
    """Reads the pixels at once, since only they tell grey from colour. Pillow refuses a huge one from its header."""
    with Image.open(path) as file:
        if mask and file.format == "JPEG":
            raise AutosegError(f"{path} is a JPEG, whose compression alters label values. Save it as PNG.")
        picture = file.copy()
    ImageOps.exif_transpose(picture, in_place=True)
    palette = _label_palette(picture) if mask else {}
    if picture.mode in _GREY_MODES or palette:
        pixels = np.asarray(picture)[None]
        pixels = pixels.astype(np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("="))
    else:
        rgba = np.moveaxis(np.asarray(picture.convert("RGBA")), -1, 0)
        pixels = rgba[:3] * (rgba[3] > 0) if mask else rgba[:3]
        if mask:
            pixels = _colour_labels(pixels)[None]
        elif (pixels == pixels[0]).all():
            pixels = pixels[:1]
    return Opened(
        Grid((*picture.size, 1), np.eye(4)), len(pixels), lambda: pixels.swapaxes(1, 2)[..., None], None, palette
    )


def _label_palette(picture: Image.Image) -> dict[int, tuple[int, ...]]:
    """The colour of each index in use, or nothing where the palette only saves space and the colours count."""
    if picture.mode != "P":
        return {}
    palette = picture.getpalette() or []
    used = {index: tuple(palette[3 * index : 3 * index + 3]) for index in np.unique(np.asarray(picture)).tolist()}
    black_is_a_label = used.get(0) != (0, 0, 0) and (0, 0, 0) in used.values()
    quantised_white = max(used) > 127 and set(used.values()) <= {(0, 0, 0), (255, 255, 255)}
    return {} if black_is_a_label or quantised_white else used


def _colour_labels(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = rgb.astype(np.int32)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


def encode(mask: np.ndarray, suffix: str, scan: Volume | None = None, mark: str = "") -> bytes:
    pixels = mask[0]
    if pixels.max() >= COLOUR:
        channels = [np.where(pixels >= COLOUR, pixels >> shift, pixels) & 255 for shift in (16, 8, 0)]
        pixels = np.stack(channels, axis=-1).astype(np.uint8)
    elif pixels.dtype == np.uint32:
        pixels = pixels.astype(np.uint16 if pixels.max() < 2**16 else np.int32)
    file, text = io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_text("Prediction", mark)
    options = {"pnginfo": text, "description": mark} if mark else {}  # PNG's and TIFF's; BMP has no room
    Image.fromarray(pixels).save(file, Image.registered_extensions()[suffix.lower()], **options)
    return file.getvalue()
