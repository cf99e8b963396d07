"""What the user has to spend."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from autoseg.core.record import Record
from autoseg.plans.configuration import Precision

DeviceKind = Literal["cpu", "cuda", "mps"]


class Device(Record):
    """A device, its fastest way to train, and its speed that way."""

    kind: DeviceKind
    name: str
    memory_gb: PositiveFloat
    precision: Precision
    channels_last: bool
    gflops: PositiveFloat  # of `Cost.work`, in training steps, beyond their fixed cost
    layer_seconds: PositiveFloat  # what a layer adds to a step, however small the patch
    file_workers: PositiveInt
    measured: bool

    def is_same_as(self, other: "Device") -> bool:
        return (self.kind, self.name) == (other.kind, other.name)

    def or_as_planned(self, planned: "Device") -> "Device":
        """The plan's entry if it is this device, since the user may have edited its precision."""
        return planned if self.is_same_as(planned) else self


class Budget(Record):
    """`seconds` and `memory_gb` are what the user stated, if anything."""

    device: Device
    seconds: PositiveFloat | None = None
    memory_gb: PositiveFloat | None = None
