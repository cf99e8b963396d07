"""What is done to a scan before any configuration resamples it."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from autoseg.core.record import Record
from autoseg.core.volume import Grid
from autoseg.plans.orientation import CODES, file_axes

Normalisation = Literal["ct", "zscore", "masked_zscore", "rgb", "rescale", "none"]
Reader = Literal[
    "SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient", "NaturalImage2DIO", "Tiff3DIO"
]
Mask = Literal["brain", "body"]
FAT_HU = -50  # fat and air lie below this, and a magnitude image never does


class CtWindow(Record):
    low: float  # intensities are clipped to this
    high: float  # and to this
    mean: float  # subtracted
    std: PositiveFloat  # divided by


class Channel(Record):
    name: str  # the modality
    normalisation: Normalisation  # of the intensities
    ct: CtWindow | None = None  # the dataset's foreground statistics, for `ct`
    # Every training scan reached below `FAT_HU`, so a scan that does not is of another kind.
    expects_negatives: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.normalisation == "ct" and self.ct is None:
            raise ValueError("the normalisation 'ct' needs `ct`, with low, high, mean and std")
        return self


class Preparation(Record):
    channels: tuple[Channel, ...] = Field(min_length=1)
    pictures: bool  # 2D images without geometry, such as PNG
    crop_to_nonzero: bool  # scans are cropped to their non-zero box
    axis_order: tuple[int, ...]  # of the canonical z, y and x, or of the reader's axes
    reader: Reader | None = None  # nnU-Net's models must see arrays as that class of its own gave them
    orientation: str | None = None  # or as a file of this orientation holds them, such as RAS, whatever the reader
    # These come first, and leave CT channels alone.
    slab_correction: bool = False  # evens out the slices where MR slabs meet
    bias_correction: bool = False  # N4
    mask: Mask | None = None  # blanks what lies outside it

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sorted(self.axis_order) != [0, 1, 2]:
            raise ValueError("axis_order must hold 0, 1 and 2")
        if self.orientation not in (None, *CODES):
            raise ValueError("orientation must be a code such as RAS")
        return self

    @property
    def channel_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)

    @property
    def corrections(self) -> list[str]:
        steps = {"slabs": self.slab_correction, "bias field": self.bias_correction, f"{self.mask} mask": self.mask}
        return [name for name, wanted in steps.items() if wanted]

    @property
    def keeps_file_axes(self) -> bool:
        return bool(self.reader and not self.reader.endswith("Reorient") and not self.pictures and not self.orientation)

    def axes_for(self, grid: Grid, ndim: int) -> tuple[int, ...]:
        """Returns a scan's canonical axes in the order of a network that resamples `ndim` of them."""
        if self.orientation or self.keeps_file_axes:  # last first
            axes = file_axes(self.orientation) if self.orientation else grid.axes
            return tuple(axes.index(2 - axis) for axis in self.axis_order)
        return slice_first(grid.shape, self.axis_order) if ndim == 2 and not self.reader else self.axis_order


def slice_first(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the axis order for one scan in 2D: a single slice is taken in its own plane, whichever that is."""
    if shape[order[0]] == 1 or 1 not in shape:
        return order
    return (flat := shape.index(1), *(axis for axis in range(3) if axis != flat))
