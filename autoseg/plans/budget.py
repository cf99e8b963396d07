"""What the user has to spend."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from autoseg.core.record import Record
from autoseg.plans.configuration import Precision

DeviceKind = Literal["cpu", "cuda", "mps"]


class Device(Record):
    """A device, its fastest way to train, and its speed that way."""

    kind: DeviceKind  # which backend of torch runs it
    name: str  # the processor and its cores, or the card
    memory_gb: PositiveFloat  # all that the device has
    precision: Precision  # of the networks, when training on this device
    channels_last: bool  # the memory layout of the feature maps
    gflops: PositiveFloat  # of `Cost.work`, in training steps, beyond their fixed cost
    layer_seconds: PositiveFloat  # what a layer adds to a step, however small the patch
    file_workers: PositiveInt  # threads that read and preprocess cases
    measured: bool  # false for a device that this machine lacks

    def is_same_as(self, other: "Device") -> bool:
        return (self.kind, self.name) == (other.kind, other.name)

    def or_as_planned(self, planned: "Device") -> "Device":
        """Returns the plan's entry if it is this device, since the user may have edited its precision."""
        return planned if self.is_same_as(planned) else self


class Budget(Record):
    """`seconds` and `memory_gb` are what the user stated, if anything."""

    device: Device
    seconds: PositiveFloat | None = None  # --time
    memory_gb: PositiveFloat | None = None  # --gpu-memory
