"""`3d_candidate`: a fine stage that runs only near what the coarse one found."""

from autoseg.planners.choice import LOWRES
from autoseg.plans.configuration import Configuration
from autoseg.plans.handover import CandidateRegion

REGION = CandidateRegion(recall=0.99, spare_voxels=1, least_voxels=3, most_voxels=12, class_weights=True)


def with_candidate_region(fine: Configuration) -> Configuration:
    fine = fine.with_augmentation(elastic=0.2, elastic_sigma=4, elastic_grid=32)
    return fine.replace(previous_stage=LOWRES, handover=REGION)
