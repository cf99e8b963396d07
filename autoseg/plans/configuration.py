"""One way to segment a dataset: its spacing, patch, network and recipe. Axes run slowest first."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from autoseg.core.record import Record, Share
from autoseg.plans.handover import NEIGHBOURS, CoarseLabels, CoarseMask, Handover, Saliency
from autoseg.plans.interpolation import NAMED, Interpolation
from autoseg.plans.labels import Labels
from autoseg.plans.network import Network, Sizes

Loss = Literal["dice-ce", "ce", "dice"]
Level = Share | Literal["auto"]
Precision = Literal["fp32", "bf16", "fp16"]


class Augmentation(Record):
    """Each share is the chance that a patch gets that change."""

    rotation: Share
    rotation_degrees: float = Field(ge=0, le=180)
    scaling: Share
    scaling_range: tuple[PositiveFloat, PositiveFloat]
    elastic: Share = 0.0
    elastic_sigma: PositiveFloat = 4.0  # of the displacements, in voxels of the finest axis
    elastic_grid: PositiveInt = 32  # such voxels between two displacements
    in_plane: bool  # leave the first of three axes alone, as its slices are thick
    mirror_axes: tuple[int, ...]
    noise: Share
    blur: Share
    brightness: Share
    contrast: Share
    low_resolution: Share
    inverted_gamma: Share
    gamma: Share
    tone: Share
    shading: Share

    def none(self) -> "Augmentation":
        settings = ("rotation_degrees", "elastic_sigma")
        chances = (name for name, value in self if isinstance(value, float) and name not in settings)
        return self.replace(**dict.fromkeys(chances, 0), mirror_axes=())


class EarlyStopping(Record):
    """Some training patients are held out. The weights with the least loss on them are kept."""

    held_out: float = Field(default=0.15, gt=0, le=0.5)
    looks: PositiveInt = 20  # in a whole run
    patience: PositiveInt = 6  # looks without a gain that end it


class Recipe(Record):
    optimiser: Literal["sgd", "muon"]
    learning_rate: PositiveFloat
    momentum: float = Field(gt=0, lt=1)
    weight_decay: float = Field(ge=0)
    warmup_steps: int = Field(ge=0)
    hold: float = Field(ge=0, lt=1)  # the share of the run before the rate starts to fall
    decay_power: PositiveFloat
    gradient_clip: PositiveFloat | None
    foreground_logit: float  # the outputs' first bias
    batch_dice: bool
    supervised_levels: PositiveInt
    soft_labels: bool  # a voxel's target is the share of it that each label fills
    foreground_share: Share
    augmentation: Augmentation
    loss: Loss = "dice-ce"
    skeleton_labels: tuple[int, ...] = ()  # the values whose skeleton's recall is part of the loss
    skeleton_weight: PositiveFloat = 1.0
    cycles: PositiveInt = 1  # of the learning rate. The weights at their ends are averaged.
    early_stopping: EarlyStopping | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cycles > 1 and self.early_stopping:
            raise ValueError("cycles and early_stopping each choose the final weights: use one")
        return self


class Window(Record):
    overlap: float = Field(ge=0, lt=1)
    mirror_axes: tuple[int, ...]

    def hurried(self, patch: Sequence[int]) -> "Window":
        """Without mirroring, and overlapping by 16 voxels: no more than a quarter, and no less than an eighth."""
        return Window(overlap=min(self.overlap, 0.25, max(0.125, 16 / max(patch))), mirror_axes=())


class InferenceConfig(Record):
    """What prediction needs of a configuration, whoever trained it."""

    spacing: tuple[PositiveFloat, ...]
    patch_size: Sizes
    interpolation: Literal["cubic", "area"] | Interpolation
    previous_stage: str | None = Field(default=None, pattern=r"^[^/\\.:]+$")
    handover: Handover | CoarseMask | None = None
    network: Network
    window: Window
    # A network for each side of a level along the patient's long axis: a share of the scan, from the feet.
    compartments: Level | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        ndim, stride = self.network.ndim, self.network.total_stride
        if self.saliency:
            if (ndim, len(self.patch_size), len(self.spacing)) != (2, 2, 3) or self.previous_stage:
                raise ValueError("saliency needs a 2D network and patch, a spacing of 3 axes and no previous_stage")
        elif len(self.spacing) != ndim or len(self.patch_size) != ndim:
            raise ValueError(f"spacing and patch_size need {ndim} axes, as the network has")
        elif (self.previous_stage is None) != (self.handover is None) or (self.handover and ndim == 2):
            raise ValueError("previous_stage and handover go together, and only in 3D")
        if any(size % step for size, step in zip(self.patch_size, stride, strict=True)):
            raise ValueError(f"patch_size must be a multiple of the network's total stride, {list(stride)}")
        if self.compartments is not None and self.handover:
            raise ValueError("compartments are for a configuration of one stage")
        if self.patch_size == stride:
            raise ValueError(f"patch_size must be larger than the network's total stride, {list(stride)}")
        if not set(self.window.mirror_axes) <= set(range(ndim)):
            raise ValueError(f"mirror_axes must lie between 0 and {ndim - 1}")
        return self

    @property
    def saliency(self) -> Saliency | None:
        return self.handover if isinstance(self.handover, Saliency) else None

    @property
    def is_split(self) -> bool:
        return self.compartments is not None

    @property
    def methods(self) -> Interpolation:
        return NAMED[self.interpolation] if isinstance(self.interpolation, str) else self.interpolation

    @property
    def soft_labels(self) -> bool:
        return False

    def serving(self, label: str) -> Self:
        """A saliency stage for another label."""
        assert self.saliency
        return self.replace(handover=self.saliency.replace(label=label))

    def learnt(self, labels: Labels) -> Labels:
        """Those of a dataset's labels that this configuration's masks hold."""
        return labels.only(self.saliency.label) if self.saliency else labels

    def guides(self, labels: Labels) -> int:
        """The input channels that hold a coarse stage's labels."""
        if isinstance(self.handover, CoarseMask):
            return len(labels.values)
        return len(labels.mask_values) - 1 if isinstance(self.handover, CoarseLabels) else 0

    def inputs(self, channels: int, labels: Labels) -> int:
        """The network's input channels, for scans of that many."""
        return channels * len(NEIGHBOURS) if self.saliency else channels + self.guides(labels) + self.is_split

    @property
    def tile(self) -> tuple[int, ...]:
        """The patch in three axes: a 2D patch is one slice."""
        return (1, *self.patch_size)[-3:]

    def spacing_for(self, spacing: tuple[float, ...]) -> tuple[float, ...]:
        """What a scan of this spacing is resampled to. In 2D it keeps its slices."""
        return (spacing[0], *self.spacing)[-3:]

    def shape_for(self, shape: tuple[int, ...], spacing: tuple[float, ...]) -> tuple[int, ...]:
        return resampled_shape(shape, spacing, self.spacing_for(spacing))


class Configuration(InferenceConfig):
    interpolation: Literal["cubic", "area"]
    handover: Handover | None = None
    batch_size: PositiveInt
    time_share: float = Field(default=1.0, gt=0, le=1)  # of a fold's time, for a stage that comes before another
    recipe: Recipe

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        if not set(self.recipe.augmentation.mirror_axes) <= set(range(self.network.ndim)):
            raise ValueError(f"mirror_axes must lie between 0 and {self.network.ndim - 1}")
        return self

    @property
    def soft_labels(self) -> bool:
        return self.recipe.soft_labels


def resampled_shape(shape: tuple[int, ...], spacing: tuple[float, ...], target: tuple[float, ...]) -> tuple[int, ...]:
    """A single slice stays one, since the thickness that its header gives is often a placeholder."""
    sizes = zip(shape, spacing, target, strict=True)
    return tuple(1 if size == 1 else max(1, round(old / new * size)) for size, old, new in sizes)
