"""`rstn`: a coarse and a fine pass of a 2D network over each of three views, for one small label."""

import math
from dataclasses import replace

import numpy as np

from autoseg.planners.auto import TimePlanner
from autoseg.planners.choice import Choice, Role
from autoseg.planners.geometry import Geometry
from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.handover import VIEWS, Saliency

_MARGIN_PIXELS = 20  # Yu et al.'s, in the scans' own pixels
_BATCH = 6
_REACH = 0.5  # of an organ's extent: the coarse round may find its head and its tail apart
# By the number of patients. After a few, a view is sure of only a part of a new organ, and each of another part.
_THRESHOLDS = (15, 60), (0.3, 0.5)


def smallest_label(fingerprint: Fingerprint) -> str:
    """Returns the least in volume of the labels or regions that are common enough to be learnt."""
    facts = {name: fingerprint.facts_of(name) for name in fingerprint.labels.targets}
    common = [name for name, parts in facts.items() if any(part in fingerprint.common_labels for part in parts)]
    volumes = {name: sum(part.volume_mm3 for part in facts[name]) for name in common}
    return min(volumes, key=volumes.__getitem__, default=list(fingerprint.labels.targets)[-1])


def plan_rstn(planner: TimePlanner) -> Choice:
    """Plans it as a 2D configuration on square slices, of which a patch should see most."""
    label, geometry = smallest_label(planner.fingerprint), planner.geometry
    native = float(geometry.spacing.min())
    side = float(np.median(geometry.spacing * geometry.shape)) / native
    role = Role(
        label=max(planner.fingerprint.facts_of(label), key=lambda facts: facts.volume_mm3, default=None),
        voxels_across=16,
        least_across=4,
        searched=6,  # so that the least cover is half a slice
        most_stages=5,
        views=len(VIEWS),
        batch=_BATCH,
        networks=2,
        finish=lambda flat: _with_saliency(flat, label, native, planner.fingerprint),
    )
    cubes = Geometry(geometry.axis_order, np.full(3, native), np.full(3, side), "the scans' finest spacing")
    return replace(planner, geometry=cubes, role=role).choose(2)


def _with_saliency(flat: Configuration, label: str, native_mm: float, fingerprint: Fingerprint) -> Configuration:
    """Adds the handover to a 2D configuration. The voxels are cubes, so that one network's shape serves all views."""
    size, patients = min(flat.spacing), len(fingerprint.patients)
    extent_mm = max((max(facts.extent_mm) for facts in fingerprint.facts_of(label)), default=0)
    handover = Saliency(
        label=label,
        margin=max(4, round(_MARGIN_PIXELS * native_mm / size)),
        phases=(1, 3, 4),
        coarse_weight=0.333,
        rounds=10,
        agreement=0.99,
        shared=True,
        reach=math.ceil(_REACH * extent_mm / size),
        threshold=round(float(np.interp(patients, *_THRESHOLDS)), 2),
    )
    return flat.replace(
        spacing=(size,) * 3,
        handover=handover,
        recipe=flat.recipe.replace(foreground_share=0.5),
        window=flat.window.replace(overlap=0.25),
    )
