"""Specks: lesions of a few voxels, such as aneurysms, which may lie anywhere and fill almost none of a scan.

Where they are tells nothing, so the patches are small and many, at the scans' own spacing. Most of them then hold
nothing of note, and instance norm would amplify their noise.
"""

from dataclasses import replace
from math import prod

from autoseg.planners.auto import TimePlanner
from autoseg.planners.choice import Choice
from autoseg.planners.recipes import names_a_side
from autoseg.plans.configuration import Configuration
from autoseg.plans.organs import names_single_organ

SPECK_VOXELS = 6  # of the scans' own, across a label that a coarse stage would miss
_MOST_SHARE = 1e-3  # of the median scan
_SURE_SIDE = 6  # cases. In fewer, a lesion may well lie on one side by chance.
_BATCH = 8


def are_specks(planner: TimePlanner) -> bool:
    """A small organ is none, and nor is a label with a side: those are found by what lies around them."""
    fingerprint, geometry = planner.fingerprint, planner.geometry
    labels = fingerprint.common_labels
    placed = any(names_a_side(name) or names_single_organ(name) for name in fingerprint.labels.targets)
    placed = placed or any(facts.side and facts.cases >= _SURE_SIDE for facts in labels)
    if not labels or placed or any(facts.tubular or facts.one_organ for facts in labels):
        return False
    thin = max(facts.thickness_mm for facts in labels) < SPECK_VOXELS * geometry.spacing.min()
    return thin and sum(facts.volume_mm3 for facts in labels) < _MOST_SHARE * prod(geometry.shape * geometry.spacing)


def plan_for_specks(planner: TimePlanner) -> Choice:
    symmetry = planner.symmetry

    def finish(configuration: Configuration) -> Configuration:
        return planner.role.finish(_with_speck_recipe(configuration, () if symmetry.sided else (0, 1, 2)))

    role = replace(planner.role, native=True, batch=_BATCH, norm="batch", overlap=0.25, finish=finish)
    choice = replace(planner, role=role).choose(3)
    reasons = {
        "batch": "many small patches, as the labels are specks",
        "recipe": f"{choice.reasons['recipe']}; most patches are aimed at a label or at what looks like one",
        "mirroring": symmetry.reason if symmetry.sided else "specks look alike from every side",
    }
    return Choice(choice.configuration, choice.reasons | reasons)


def _with_speck_recipe(configuration: Configuration, mirrored: tuple[int, ...]) -> Configuration:
    configuration = configuration.with_augmentation(
        rotation=0.7, rotation_degrees=30, scaling=0.7, scaling_range=(0.7, 1.4), elastic=0, mirror_axes=mirrored
    )
    return configuration.replace(
        recipe=configuration.recipe.replace(foreground_share=0.5, look_alikes=True, lesion_dice=True),
        window=configuration.window.replace(mirror_axes=mirrored, scouted=True),
    )
