"""The cascades' names, and what each adds to a configuration that works alone."""

from autoseg.plans.configuration import Configuration
from autoseg.plans.handover import CandidateRegion, CoarseLabels, Saliency

LOWRES, CASCADE, CANDIDATE, RSTN = "3d_lowres", "3d_cascade_fullres", "3d_candidate", "rstn"
REGION = CandidateRegion(recall=0.99, spare_voxels=1, least_voxels=3, most_voxels=12, class_weights=True)
_MARGIN_PIXELS = 20  # Yu et al.'s, in the scans' own pixels


def with_coarse_labels(fine: Configuration, coarse: Configuration) -> Configuration:
    radius_mm = round(2.5 * min(coarse.spacing), 6)
    handover = CoarseLabels(morphology=0.4, radius_mm=radius_mm, removal=0.2, shift=0.8, blank=0.25)
    return fine.replace(previous_stage=LOWRES, handover=handover)


def with_candidate_region(fine: Configuration) -> Configuration:
    recipe = fine.recipe.replace(augmentation=fine.recipe.augmentation.replace(elastic=0.2))
    return fine.replace(previous_stage=LOWRES, handover=REGION, recipe=recipe)


def with_saliency(flat: Configuration, label: str, native_mm: float) -> Configuration:
    """From a 2D configuration of square pixels. The voxels are cubes, so that one shape of network serves all views."""
    size = min(flat.spacing)
    handover = Saliency(
        label=label,
        margin=max(4, round(_MARGIN_PIXELS * native_mm / size)),
        phases=(1, 3, 4),
        coarse_weight=0.333,
        rounds=10,
        agreement=0.99,
    )
    return flat.replace(
        spacing=(size,) * 3,
        handover=handover,
        recipe=flat.recipe.replace(foreground_share=0.5),
        window=flat.window.replace(overlap=0.25),
    )
