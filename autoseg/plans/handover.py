"""What a fine stage takes from the coarse one before it."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from autoseg.core.record import Record, Share


class CoarseLabels(Record):
    """The coarse mask as one-hot channels. Each share is the chance that training spoils a patch's that way."""

    kind: Literal["labels"] = "labels"
    morphology: Share  # erosion, dilation, opening or closing
    radius_mm: PositiveFloat
    removal: Share  # of one of a label's components
    shift: Share = 0.0  # of the whole mask, by up to half the radius along each axis
    blank: Share = 0.0


class CoarseMask(Record):
    """nnU-Net's: the coarse stage's finished mask of the scan, resampled, with a channel for each label value."""

    kind: Literal["mask"] = "mask"


class CandidateRegion(Record):
    """The coarse foreground, dilated. Distances are in voxels of the coarse stage's finest axis."""

    kind: Literal["region"] = "region"
    recall: Share  # of each label, over the training cases
    spare_voxels: int = Field(ge=0)  # added to what gives that recall, as the coarse stage has seen those cases
    least_voxels: PositiveInt
    most_voxels: int = Field(ge=1, le=250)
    class_weights: bool


class Saliency(Record):
    """The coarse probabilities of one label, as a learnt gain on the image and a box to crop it to."""

    kind: Literal["saliency"] = "saliency"
    label: str
    margin: PositiveInt  # voxels around the box; from none to twice as many in training
    phases: tuple[NonNegativeFloat, NonNegativeFloat, PositiveFloat]  # their relative lengths
    coarse_weight: Share
    rounds: PositiveInt
    agreement: Share  # the Dice between two rounds that ends the iteration
    anchor: Share = 0.5  # the coarse round's part in every later one, without which an error can feed on itself


Handover = Annotated[CoarseLabels | CandidateRegion | Saliency, Field(discriminator="kind")]
VIEWS = (0, 1, 2)  # the axis that each view of a saliency stage slices along
NEIGHBOURS = (-1, 0, 1)  # the slices that it sees, around the one that it labels
