"""One way to segment a dataset: its spacing, patch, network and recipe. Axes run slowest first."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from autoseg.core.record import Record, Share
from autoseg.plans.handover import CoarseMask, Handover, Saliency, TrainedHandover
from autoseg.plans.interpolation import NAMED, Interpolation
from autoseg.plans.labels import Labels
from autoseg.plans.network import Network, Sizes

Loss = Literal["dice-ce", "ce", "dice"]
Level = Share | Literal["auto"]
Precision = Literal["fp32", "bf16", "fp16"]


class Augmentation(Record):
    """Each share is the chance that a patch gets that change."""

    rotation: Share  # about every axis, or in the plane alone
    rotation_degrees: float = Field(ge=0, le=180)  # the largest angle, either way
    scaling: Share  # by one factor along every axis
    scaling_range: tuple[PositiveFloat, PositiveFloat]  # the least and the greatest factor
    elastic: Share = 0.0  # a smooth random deformation
    elastic_sigma: PositiveFloat = 4.0  # of the displacements, in voxels of the finest axis
    elastic_grid: PositiveInt = 32  # such voxels between two displacements
    in_plane: bool  # leave the first of three axes alone, as its slices are thick
    mirror_axes: tuple[int, ...]  # each is mirrored in half of the patches
    noise: Share  # Gaussian
    blur: Share  # Gaussian
    brightness: Share  # a factor on the intensities
    contrast: Share  # a stretch about the mean
    low_resolution: Share  # downsampling and upsampling again
    inverted_gamma: Share  # gamma on the negated image
    gamma: Share  # a power of the intensities
    tone: Share  # a random curve that keeps their order
    shading: Share  # a smooth bias field
    pasting: Share = 0.0  # copies of the training cases' lesions, laid into the organ that `hosts` gives; in 3D
    hosts: dict[int, int] = Field(default={})  # the value of the organ around a lesion, by the lesion's value

    def none(self) -> "Augmentation":
        settings = ("rotation_degrees", "elastic_sigma")
        chances = (name for name, value in self if isinstance(value, float) and name not in settings)
        return self.replace(**dict.fromkeys(chances, 0), mirror_axes=())


class EarlyStopping(Record):
    """Some training patients are held out. The weights with the least loss on them are kept."""

    held_out: float = Field(default=0.15, gt=0, le=0.5)  # the share of the training patients
    looks: PositiveInt = 20  # in a whole run
    patience: PositiveInt = 6  # looks without a gain that end it


class Recipe(Record):
    optimiser: Literal["sgd", "muon"]  # SGD with Nesterov momentum, or Muon with AdamW
    learning_rate: PositiveFloat  # at its peak
    momentum: float = Field(gt=0, lt=1)  # of the optimiser
    weight_decay: float = Field(ge=0)  # of the kernels under Muon, and of all weights under SGD
    warmup_steps: int = Field(ge=0)  # over which the rate rises to its peak
    hold: float = Field(ge=0, lt=1)  # the share of the run before the rate starts to fall
    decay_power: PositiveFloat  # of the polynomial that the rate falls by
    gradient_clip: PositiveFloat | None  # the largest norm of the gradient
    foreground_logit: float  # the outputs' first bias
    batch_dice: bool  # whether Dice is taken over the batch, or per sample
    lesion_dice: bool = False  # in place of either: per patch with a label, and those share the false positives
    supervised_levels: PositiveInt  # the resolutions that deep supervision covers
    soft_labels: bool  # a voxel's target is the share of it that each label fills
    foreground_share: Share  # of the patches in a batch, that are aimed at a label
    look_alikes: bool = False  # the other patches are mostly aimed at background as bright, or as dark, as the labels
    augmentation: Augmentation
    loss: Loss = "dice-ce"  # Dice, cross-entropy or their sum
    skeleton_labels: tuple[int, ...] = ()  # the values whose skeleton's recall is part of the loss
    skeleton_weight: PositiveFloat = 1.0  # of that recall in the loss
    cycles: PositiveInt = 1  # of the learning rate. The weights at their ends are averaged.
    early_stopping: EarlyStopping | None = None
    conventions: Literal["autoseg", "nnunet"] = "autoseg"  # whose way to place, blur and mask patches and weigh regions

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cycles > 1 and self.early_stopping:
            raise ValueError("cycles and early_stopping each choose the final weights: use one")
        return self


class Window(Record):
    overlap: float = Field(ge=0, lt=1)  # the least share by which tiles overlap
    mirror_axes: tuple[int, ...]  # that prediction averages over
    scouted: bool = False  # the labels are so rare that validation too runs tiles and mirrorings only near them

    def hurried(self, patch: Sequence[int]) -> "Window":
        """Returns the window of --fast: no mirroring, and an overlap of 16 voxels, between an eighth and a quarter."""
        return Window(overlap=min(self.overlap, 0.25, max(0.125, 16 / max(patch))), mirror_axes=())


class InferenceConfig(Record):
    """What prediction needs of a configuration, whoever trained it."""

    spacing: tuple[PositiveFloat, ...]  # millimetres that the scans are resampled to
    patch_size: Sizes  # in voxels; a multiple of the total stride
    interpolation: Literal["cubic", "area"] | Interpolation  # how scans, labels and logits are resampled
    previous_stage: str | None = Field(default=None, pattern=r"^[^/\\.:]+$")  # a cascade's coarse configuration
    handover: TrainedHandover | CoarseMask | None = None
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

    @property
    def method(self) -> Handover:
        """The handover, or the facts of a stage that works alone."""
        return self.handover or Handover()

    @property
    def served_label(self) -> str | None:
        """The one label that this configuration learns, if it does not learn them all."""
        return self.saliency.label if self.saliency else None

    @property
    def is_single_network(self) -> bool:
        return not (self.saliency or self.is_split)

    @property
    def repeats_its_step(self) -> bool:
        """Whether every step runs the same kernels on the same shapes, and draws nothing."""
        return self.is_single_network and not self.network.dropout

    def serving(self, label: str) -> Self:
        """Returns this configuration for another `served_label`."""
        assert self.saliency
        return self.replace(handover=self.saliency.replace(label=label))

    def learnt(self, labels: Labels) -> Labels:
        """Returns those of a dataset's labels that this configuration's masks hold."""
        return labels.only(self.served_label) if self.served_label else labels

    def inputs(self, channels: int, labels: Labels) -> int:
        """Returns the network's input channels, for scans of that many."""
        return channels * len(self.method.neighbours) + self.method.previous_channels(labels) + int(self.is_split)

    @property
    def tile(self) -> tuple[int, ...]:
        """The patch in three axes: a 2D patch is one slice."""
        return (1, *self.patch_size)[-3:]

    def spacing_for(self, spacing: tuple[float, ...]) -> tuple[float, ...]:
        """Returns what a scan of this spacing is resampled to. In 2D it keeps its slices."""
        return (spacing[0], *self.spacing)[-3:]

    def shape_for(self, shape: tuple[int, ...], spacing: tuple[float, ...]) -> tuple[int, ...]:
        return resampled_shape(shape, spacing, self.spacing_for(spacing))


class Configuration(InferenceConfig):
    interpolation: Literal["cubic", "area"]
    handover: TrainedHandover | None = None  # what it takes from the coarse stage
    batch_size: PositiveInt  # patches a step, over all processes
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

    def with_augmentation(self, **changes: Any) -> Self:
        return self.replace(recipe=self.recipe.replace(augmentation=self.recipe.augmentation.replace(**changes)))


def resampled_shape(shape: tuple[int, ...], spacing: tuple[float, ...], target: tuple[float, ...]) -> tuple[int, ...]:
    """Returns the new shape. A single slice stays one, since the thickness in its header is often a placeholder."""
    sizes = zip(shape, spacing, target, strict=True)
    return tuple(1 if size == 1 else max(1, round(old / new * size)) for size, old, new in sizes)
