"""`3d_refine`: a fine stage that starts from the coarse one, runs near what it finds, and is averaged with it."""

from autoseg.planners.choice import LOWRES
from autoseg.plans.configuration import Configuration
from autoseg.plans.handover import Refinement
from autoseg.plans.labels import Labels
from autoseg.plans.organs import names_single_organ

MARGIN_VOXELS = 2.5  # of the coarse stage
_COARSE_WEIGHT = 0.45  # just under a half, so that a sure fine stage can add a lesion that the coarse one missed


def with_refinement(fine: Configuration, coarse: Configuration, labels: Labels) -> Configuration:
    """Only single organs are anchored: any other label may be a lesion too small for the coarse stage."""
    handover = Refinement(
        margin_mm=round(MARGIN_VOXELS * min(coarse.spacing), 6),
        coarse_weight=_COARSE_WEIGHT,
        anchored=tuple(filter(names_single_organ, labels.targets)),
    )
    return fine.replace(previous_stage=LOWRES, handover=handover)
