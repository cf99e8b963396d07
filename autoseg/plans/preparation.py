"""What is done to a scan before any configuration resamples it."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from autoseg.plans.record import Record

Normalisation = Literal["ct", "zscore", "masked_zscore", "rgb", "rescale", "none"]


class CtWindow(Record):
    low: float
    high: float
    mean: float
    std: PositiveFloat


class Channel(Record):
    name: str
    normalisation: Normalisation
    ct: CtWindow | None = None
    # Every training scan had Hounsfield units below zero, so a scan without any is of another kind.
    expects_negatives: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.normalisation == "ct" and self.ct is None:
            raise ValueError("the normalisation 'ct' needs `ct`, with low, high, mean and std")
        return self


class Preparation(Record):
    channels: tuple[Channel, ...] = Field(min_length=1)
    pictures: bool
    crop_to_nonzero: bool
    axis_order: tuple[int, ...]  # of the canonical z, y and x

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sorted(self.axis_order) != [0, 1, 2]:
            raise ValueError("axis_order must hold 0, 1 and 2")
        return self

    @property
    def channel_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)
