"""What a fine stage takes from the coarse one before it.

Each kind has a module of its name under `handovers/` in the planners, the trainers and inference.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from autoseg.core.record import Record, Share
from autoseg.plans.labels import Labels

VIEWS = (0, 1, 2)  # axial, coronal and sagittal: the axis that each slices along


class Handover(Record):
    """The facts that hold for a stage that works alone. Each kind overrides those that it changes."""

    views: ClassVar[tuple[int, ...]] = (0,)  # the axes that a 2D network slices along, in turn
    neighbours: ClassVar[tuple[int, ...]] = (0,)  # the slices that it sees, around the one that it labels
    first_part: ClassVar[str] = ""  # the name of the network's module that runs first, if it has several
    warm_start: ClassVar[bool] = False  # whether training starts from the coarse stage's weights

    def previous_channels(self, labels: Labels) -> int:
        """Returns the number of input channels that hold the coarse stage's segmentation."""
        return 0


class CoarseLabels(Handover):
    """The coarse segmentation as one-hot channels. Each share is the chance that training perturbs it that way."""

    kind: Literal["labels"] = "labels"
    morphology: Share  # erosion, dilation, opening or closing
    radius_mm: PositiveFloat  # the largest of those operations
    removal: Share  # of one of a label's connected components
    shift: Share = 0.0  # of the whole segmentation, by up to half the radius along each axis
    blank: Share = 0.0  # of the whole segmentation

    def previous_channels(self, labels: Labels) -> int:
        return len(labels.mask_values) - 1


class CoarseMask(Handover):
    """nnU-Net's: the coarse stage's finished mask of the scan, resampled, with a channel for each label value."""

    kind: Literal["mask"] = "mask"

    def previous_channels(self, labels: Labels) -> int:
        return len(labels.values)


class CandidateRegion(Handover):
    """The coarse foreground, dilated, as the fine stage's ROI. Distances are in voxels of the coarse stage."""

    kind: Literal["region"] = "region"
    recall: Share  # of each label, that the dilation must reach on the training cases
    spare_voxels: int = Field(ge=0)  # added to what gives that recall, as the coarse stage has seen those cases
    least_voxels: PositiveInt  # the smallest dilation
    most_voxels: int = Field(ge=1, le=250)  # the largest dilation
    class_weights: bool  # whether the cross-entropy is weighted by the labels' rarity in the ROI


class Refinement(Handover):
    """The coarse stage's weights as the fine one's start, its foreground as the ROI, its probabilities as a vote."""

    warm_start = True

    kind: Literal["refinement"] = "refinement"
    margin_mm: PositiveFloat  # around the coarse foreground
    coarse_weight: Share  # the coarse probabilities' part in the final ones
    anchored: tuple[str, ...] = ()  # the labels that the fine stage may find only where the coarse one suspects them
    least_mm3: dict[str, PositiveFloat] = Field(default={})  # the least volumes of the organs that are one solid piece
    hosts: dict[int, int] = Field(default={})  # the value of the organ around a lesion, by the lesion's value
    lesion_weight: Share = 0.15  # the coarse probabilities' part in telling those lesions from their organ


class Saliency(Handover):
    """The coarse probabilities of one label, as a learnt gain on the image and a box to crop it to."""

    views = VIEWS
    neighbours = (-1, 0, 1)
    first_part = "coarse.0"

    kind: Literal["saliency"] = "saliency"
    label: str  # the one label or region that it segments
    margin: PositiveInt  # voxels around the box; from none to twice as many in training
    phases: tuple[NonNegativeFloat, NonNegativeFloat, PositiveFloat]  # the three training phases' relative lengths
    coarse_weight: Share  # the coarse networks' part of the loss
    rounds: PositiveInt  # the most that prediction iterates
    agreement: Share  # the Dice between two rounds that ends the iteration
    anchor: Share = 0.5  # the coarse round's part in every later one, without which an error can feed on itself
    shared: bool = False  # whether one U-Net serves as the coarse and the fine network of every view
    threshold: float = Field(default=0.5, gt=0, lt=1)  # the views' mean probability from which a voxel is the label
    reach: int = Field(default=0, ge=0)  # voxels from a single organ's large parts that its box may span; 0 for any


TrainedHandover = Annotated[CoarseLabels | CandidateRegion | Refinement | Saliency, Field(discriminator="kind")]
