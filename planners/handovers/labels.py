"""`3d_cascade_fullres`: a fine stage that sees the coarse segmentation."""

from autoseg.planners.choice import LOWRES
from autoseg.plans.configuration import Configuration
from autoseg.plans.handover import CoarseLabels


def with_coarse_labels(fine: Configuration, coarse: Configuration) -> Configuration:
    radius_mm = round(2.5 * min(coarse.spacing), 6)
    handover = CoarseLabels(morphology=0.4, radius_mm=radius_mm, removal=0.2, shift=0.8, blank=0.25)
    return fine.replace(previous_stage=LOWRES, handover=handover)


def perturbed_as_nnunet(fine: Configuration) -> Configuration:
    """Returns any cascade with nnU-Net's perturbation: a radius of up to 8 voxels, and no shifting or blanking."""
    if not isinstance(fine.handover, CoarseLabels):
        return fine
    return fine.replace(handover=fine.handover.replace(shift=0, blank=0, radius_mm=round(8 * min(fine.spacing), 6)))
