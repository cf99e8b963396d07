"""A classifier's model.json, and the input that it makes of an image."""

from importlib.util import find_spec
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveInt

from autoseg.cells.nucleus import NUCLEUS, segment_cell
from autoseg.core.errors import AutosegError
from autoseg.core.files import digest
from autoseg.core.record import Record
from autoseg.plans.plan import Length

BackboneName = Literal["vgg16", "resnet50", "alexnet"]
LEAST_SIZE, MOST_SIZE = 64, 1024


class Classifier(Record):
    format_version: Literal[1] = 1
    backbone: BackboneName
    classes: tuple[str, ...] = Field(min_length=2)
    size: int = Field(ge=LEAST_SIZE, le=MOST_SIZE)  # of the network's input
    crop: PositiveInt | None  # the side of the window around the nucleus, in the image's pixels
    start: str  # "imagenet", "random", or a digest of the user's file
    length: Length
    seed: int
    cells: str  # a digest of all images, their classes and their slides
    validated: str  # and of those that this fold leaves out

    @property
    def family(self) -> str:
        """A digest that is the same for the folds of one ensemble."""
        return digest(self.backbone, self.classes, self.size, self.crop, self.start, self.length, self.cells)


def check_installed() -> None:
    if not all(map(find_spec, ("torchvision", "huggingface_hub", "sklearn"))):
        raise AutosegError("Classifying cells needs more packages. In autoseg's folder, run: pip install '.[cells]'")


def to_input(rgb: np.ndarray, size: int, crop: int | None) -> np.ndarray:
    """Returns a square of the image, or around its nucleus. It is padded, since a cell's shape tells its class."""
    side, centre = crop or max(rgb.shape[:2]), np.array(rgb.shape[:2]) / 2
    if crop and len(points := np.argwhere(segment_cell(rgb) == NUCLEUS)):
        centre = points.mean(axis=0)
    top, left = np.rint(centre - side / 2).astype(int).tolist()
    square = Image.new("RGB", (side, side), tuple(np.median(rgb, axis=(0, 1)).astype(int).tolist()))
    square.paste(Image.fromarray(rgb), (-left, -top))
    return np.asarray(square.resize((size, size), Image.Resampling.BILINEAR))
