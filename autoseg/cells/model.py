"""A classifier's model.json."""

from importlib.util import find_spec
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest
from autoseg.core.record import Record
from autoseg.plans.plan import Length

BackboneName = Literal["vgg16", "resnet50", "alexnet"]
LEAST_SIZE, MOST_SIZE = 64, 1024


class Classifier(Record):
    format_version: Literal[1, 2] = 1  # 1 knows no frozen network, and centres a crop by `nucleus_v1`
    backbone: BackboneName
    classes: tuple[str, ...] = Field(min_length=2)
    size: int = Field(ge=LEAST_SIZE, le=MOST_SIZE)  # of the network's input
    crop: PositiveInt | None  # the side of the window around the nucleus, in the image's pixels
    start: str  # "imagenet", "random", or a digest of the user's file
    length: Length | None  # of the fine-tuning. None: the network is frozen, and has a kernel head
    seed: int
    cells: str  # a digest of all images, their classes and their slides
    validated: str  # and of those that this fold leaves out

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.length and (not self.crop or self.format_version == 1):
            raise ValueError("a frozen network, which has no length, needs a crop and format version 2")
        return self

    @property
    def family(self) -> str:
        """A digest that is the same for the folds of one ensemble."""
        settings = self.backbone, self.classes, self.size, self.crop, self.start, self.length, self.cells
        return digest(*settings) if self.format_version == 1 else digest(*settings, self.format_version)


def check_installed() -> None:
    if not all(map(find_spec, ("torchvision", "huggingface_hub", "sklearn"))):
        raise AutosegError("Classifying cells needs more packages. In autoseg's folder, run: pip install '.[cells]'")
