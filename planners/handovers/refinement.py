"""`3d_refine`: a fine stage that starts from the coarse one, runs near what it finds, and is averaged with it."""

from autoseg.planners.choice import LOWRES
from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.handover import Refinement
from autoseg.plans.organs import names_single_organ

MARGIN_VOXELS = 2.5  # of the coarse stage
_SOLID_VOXELS = 4  # of the coarse stage, across an organ: it finds a thinner one in pieces
_COARSE_WEIGHT = 0.45  # just under a half, so that a sure fine stage can add a lesion that the coarse one missed


def with_refinement(fine: Configuration, coarse: Configuration, fingerprint: Fingerprint) -> Configuration:
    """Only single organs are anchored: any other label may be a lesion too small for the coarse stage."""
    organs = {name: fingerprint.facts_of(name) for name in fingerprint.labels.targets if names_single_organ(name)}
    solid_mm = _SOLID_VOXELS * min(coarse.spacing)
    handover = Refinement(
        margin_mm=round(MARGIN_VOXELS * min(coarse.spacing), 6),
        coarse_weight=_COARSE_WEIGHT,
        hosts=fingerprint.hosts,
        anchored=tuple(organs),
        least_mm3={
            name: facts.smallest_piece_mm3
            for name, parts in organs.items()
            for facts in parts
            if facts.one_organ and facts.thickness_mm >= solid_mm
        },
    )
    return fine.replace(previous_stage=LOWRES, handover=handover)
