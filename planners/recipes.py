"""nnU-Net's recipe for long schedules, and ours for short ones."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from autoseg.core.volume import ANISOTROPY
from autoseg.planners.topology import Topology
from autoseg.plans.configuration import Augmentation, Recipe
from autoseg.plans.fingerprint import Fingerprint

_SIDE_WORDS = {"l", "r", "lt", "rt", "lh", "rh", "li", "re", "links", "rechts", "gauche", "droit", "droite"}
_SIDED_DEGREES = 30.0


@dataclass(frozen=True)
class Symmetry:
    sided: bool
    reason: str


def symmetry_of(fingerprint: Fingerprint) -> Symmetry:
    """Returns whether any label has a side, by its name or by where it lies.

    If so, no axis is mirrored and nothing is turned far: mirroring front and back and then turning by half a
    circle also swaps left and right, and a header may be wrong about which axis is which.
    """
    labels = fingerprint.labels
    sided = [name for name in labels.targets if names_a_side(name)]
    sided += [labels.called(facts.value) for facts in fingerprint.label_facts if facts.side]
    if sided:
        return Symmetry(True, f"'{sided[0]}' has a side, which a mirror would swap")
    return Symmetry(False, "no label has a side")


def names_a_side(name: str) -> bool:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    return bool(words & _SIDE_WORDS or re.search("left|(?<!b)right", name.lower()))


def full_recipe(topology: Topology, symmetry: Symmetry, *, batch_dice: bool) -> Recipe:
    patch = topology.patch
    in_plane = len(patch) == 3 and max(patch) > ANISOTROPY * patch[0]
    degrees = (15.0 if max(patch) > 1.5 * min(patch) else 180.0) if len(patch) == 2 else 180.0 if in_plane else 30.0
    return Recipe(
        optimiser="sgd",
        learning_rate=0.01,
        momentum=0.99,
        weight_decay=3e-5,
        warmup_steps=0,
        hold=0,
        decay_power=0.9,
        gradient_clip=12,
        foreground_logit=0,
        batch_dice=batch_dice,
        supervised_levels=max(1, len(topology.strides) - 2),
        soft_labels=False,
        foreground_share=0.33,
        augmentation=Augmentation(
            rotation=0.2,
            rotation_degrees=min(degrees, _SIDED_DEGREES) if symmetry.sided else degrees,
            scaling=0.2,
            scaling_range=(0.7, 1.4),
            in_plane=in_plane,
            mirror_axes=() if symmetry.sided else tuple(range(len(patch))),
            noise=0.1,
            blur=0.2,
            brightness=0.15,
            contrast=0.15,
            low_resolution=0.25,
            inverted_gamma=0.1,
            gamma=0.3,
            tone=0,
            shading=0,
        ),
    )


def short_recipe(topology: Topology, spacing: Sequence[float], *, calibrated: bool) -> Recipe:
    """`calibrated` intensities, as CT has, mean the same in every scan and at every place."""
    return Recipe(
        optimiser="muon",
        learning_rate=0.03,
        momentum=0.9,
        weight_decay=0.1,
        warmup_steps=10,
        hold=0.3,
        decay_power=1,
        gradient_clip=None,
        # Most voxels are background. Starting from that saves the steps that learning it would take.
        foreground_logit=-3,
        batch_dice=True,
        supervised_levels=min(2, len(topology.strides) - 1),
        soft_labels=True,
        foreground_share=0.33,
        augmentation=Augmentation(
            rotation=0.5,
            rotation_degrees=15,
            scaling=0.5,
            scaling_range=(0.83, 1.2),
            in_plane=len(spacing) == 3 and spacing[0] > 2 * min(spacing),
            mirror_axes=(),
            noise=0.1,
            blur=0.05,
            brightness=0.25,
            contrast=0.15,
            low_resolution=0.05,
            inverted_gamma=0.05,
            gamma=0.25,
            tone=0 if calibrated else 0.4,
            shading=0 if calibrated else 0.4,
        ),
    )
