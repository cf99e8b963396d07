"""plan.json: every decision, with its reason."""

import re
from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from autoseg.core.files import digest
from autoseg.core.record import Record
from autoseg.core.units import format_duration
from autoseg.plans.budget import Budget
from autoseg.plans.configuration import Configuration, Level, Loss
from autoseg.plans.handover import Refinement
from autoseg.plans.labels import Labels
from autoseg.plans.network import Network, NetworkName
from autoseg.plans.preparation import Mask, Preparation

Preset = Literal["auto", "nnunet", "resenc-m", "resenc-l", "resenc-xl"]


class Length(Record):
    """How long a fold trains: a wall clock for the whole command, or a number of steps."""

    seconds: PositiveFloat | None = None  # the wall clock
    steps: PositiveInt | None = None  # the training steps

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.seconds is None) == (self.steps is None):
            raise ValueError("give either seconds or steps")
        return self

    def share(self, share: float) -> "Length":
        """Returns a stage's part of it. The stages of a fold divide its time, but each takes all of its steps."""
        return Length(seconds=round(self.seconds * share, 3)) if self.seconds else self

    def __str__(self) -> str:
        return format_duration(self.seconds) if self.seconds else f"{self.steps:,} steps"


class Forecast(Record):
    """What one fold of a configuration is expected to take, without the stage before it."""

    median_shape: tuple[int, ...]  # of the resampled cases
    steps: int  # of training
    step_seconds: float  # for one training step
    preprocessing_seconds: float  # for the training cases
    validation_seconds: float  # for the validation cases
    total_seconds: float  # for the whole stage
    memory_bytes: int  # at its peak, on the device
    cache_bytes: int  # on the disk


class Init(Record):
    """The model that training starts from, and what the plan takes over from it."""

    weights: str  # their digest, which names their copy in the workspace
    network: Network
    spacing: tuple[PositiveFloat, ...]  # that it was trained at


class Options(Record):
    """What the user asked of the recipe and the preparation. None leaves it to the planner."""

    loss: Loss | None = None  # --loss
    cycles: PositiveInt | None = None  # --cycles
    early_stopping: bool = False  # --early-stopping
    skeleton: bool = True  # false with --no-skeleton
    compartments: Level | None = None  # --compartments
    slab_correction: bool = False  # --slab-correction
    bias_correction: bool = False  # --bias-correction
    mask: Mask | None = None  # --mask
    images: tuple[str, ...] = ()  # patterns that pick each channel's file within a case's folder
    label: str | None = None  # the pattern that picks its file of labels, or a file for each organ


def _check_pasting(name: str, configuration: Configuration, labels: Labels) -> None:
    augmentation, handover = configuration.recipe.augmentation, configuration.handover
    for hosts in (augmentation.hosts, handover.hosts if isinstance(handover, Refinement) else {}):
        if not {*hosts, *hosts.values()} <= set(values := list(labels.values)) or hosts.keys() & hosts.values():
            raise ValueError(f"the hosts of {name} must lead from lesions' values to organs', among {values}")
    if augmentation.pasting and not (augmentation.hosts and configuration.network.ndim == 3):
        raise ValueError(f"pasting in {name} needs hosts and a 3D network")


class Plan(Record):
    format_version: Literal[1] = 1
    name: str  # the dataset's
    dataset: str | None  # its folder or manifest; a plan made from a fingerprint alone has none
    preset: Preset  # --preset
    requested_network: NetworkName | None  # --network
    init: Init | None = None
    options: Options = Options()
    budget: Budget
    length: Length
    labels: Labels
    preparation: Preparation
    default: str  # the configuration that `train` runs
    configurations: dict[str, Configuration]
    # By topic. A configuration's own topics are named `<configuration>.<topic>`.
    reasons: dict[str, str]
    forecasts: dict[str, Forecast]
    checksum: str = ""  # tells an edited plan from an untouched one

    @model_validator(mode="after")
    def _check(self) -> Self:
        parents = [c.previous_stage for c in self.configurations.values() if c.previous_stage]
        if missing := [name for name in (self.default, *parents) if name not in self.configurations]:
            raise ValueError(f"there is no configuration '{missing[0]}' among {list(self.configurations)}")
        for name, configuration in self.configurations.items():
            if previous := configuration.previous_stage:
                stage = self.configurations[previous]
                if stage.handover or stage.network.ndim != 3 or stage.time_share == 1:
                    raise ValueError(f"{name} needs a previous_stage in 3D, with no handover and a time_share under 1")
            if (label := configuration.served_label) and label not in self.labels.targets:
                raise ValueError(f"{name} serves '{label}', which is not among {list(self.labels.targets)}")
            _check_pasting(name, configuration, self.labels)
        if odd := [name for name in self.configurations if not re.fullmatch(r"[\w-]+", name)]:
            raise ValueError(f"the configuration name '{odd[0]}' must be letters, digits, - and _")
        return self

    def stages(self, name: str) -> list[str]:
        """Returns the configurations that training this one takes, coarse first."""
        return list(filter(None, (self.configurations[name].previous_stage, name)))

    def _decisions(self) -> str:
        return digest(self.model_copy(update={"checksum": "", "dataset": None}))

    def sealed(self) -> Self:
        return self.replace(checksum=self._decisions())

    @property
    def edited(self) -> bool:
        return self.checksum != self._decisions()
