"""The cascades for a time budget, and the choice between one stage and two."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from autoseg.core.volume import ANISOTROPY
from autoseg.planners.auto import TimePlanner
from autoseg.planners.choice import CANDIDATE, CASCADE, LOWRES, REFINE, Choice
from autoseg.planners.handovers.labels import with_coarse_labels
from autoseg.planners.handovers.refinement import MARGIN_VOXELS, with_refinement
from autoseg.planners.handovers.region import with_candidate_region
from autoseg.planners.specks import SPECK_VOXELS, are_specks
from autoseg.plans.configuration import Configuration
from autoseg.plans.plan import Length

_COARSE_SHARE = 0.4  # of the time
_COARSER = 1.5  # the coarse stage's voxels, at least, relative to the fine stages'
_FINER_AT_MOST, _AMPLE_SIDE = 2, 38  # than the coarse stage, for a patch of up to that side: else it sees too little
_FINE_ACROSS = 16
_FEW_SLICES = 2  # across the thinnest label: with fewer, its neighbouring slices tell little
# A cascade pays when one stage leaves the thinnest label under so many voxels across, the labels and their
# surroundings fill less than this share of the scan, the fine stage is that much finer, and each stage gets its steps.
_THIN, _SPARSE, _FINER, _LEAST_STEPS = 6, 0.4, 1.3, 500


def plan_cascades(planner: TimePlanner) -> dict[str, Choice]:
    """Returns the coarse stage and the fine ones. `planner` is that of a stage that works alone."""

    def plan_coarse(finest_mm: float) -> Choice:
        role = replace(planner.role, voxels_across=3, least_across=2, native=False, finest_mm=finest_mm)
        choice = replace(planner, seconds=_COARSE_SHARE * planner.seconds, role=role).choose(3)
        return Choice(choice.configuration.replace(time_share=_COARSE_SHARE), choice.reasons)

    def plan_fine(name: str, coarse: Configuration) -> Choice:
        role = replace(
            planner.role,
            voxels_across=_FINE_ACROSS,
            searched=_searched(planner, coarse),
            finest_mm=min(coarse.spacing) / _FINER_AT_MOST,
            ample_side=_AMPLE_SIDE,
            finish=lambda fine: handovers[name](fine, coarse),
        )
        seconds = (1 - _COARSE_SHARE) * planner.seconds
        return replace(planner, seconds=seconds, forecaster=planner.forecaster.after(coarse), role=role).choose(3)

    handovers: dict[str, Callable[[Configuration, Configuration], Configuration]] = {
        CASCADE: with_coarse_labels,
        CANDIDATE: lambda fine, coarse: with_candidate_region(fine),
        REFINE: lambda fine, coarse: with_refinement(fine, coarse, planner.fingerprint),
    }
    coarse = plan_coarse(_COARSER * planner.geometry.spacing.min())
    fine = {name: plan_fine(name, coarse.configuration) for name in handovers}
    least_mm = _COARSER * max(min(choice.configuration.spacing) for choice in fine.values())
    if min(coarse.configuration.spacing) < 0.95 * least_mm:
        coarse = plan_coarse(least_mm)
        fine = {n: Choice(handovers[n](c.configuration, coarse.configuration), c.reasons) for n, c in fine.items()}
    return {LOWRES: coarse, **fine}


def _searched(planner: TimePlanner, coarse: Configuration) -> float:
    return planner.forecaster.region_share(MARGIN_VOXELS * min(coarse.spacing))


def choose_default(planner: TimePlanner, choices: Mapping[str, Choice]) -> tuple[str, str]:
    """Returns the configuration that `train` runs, and why."""
    if are_specks(planner):
        return "3d_fullres", "one stage: the labels are specks, which a coarse stage would miss"
    single, coarse, fine = (choices[name].configuration for name in ("3d_fullres", LOWRES, REFINE))
    if (label := planner.fingerprint.thinnest) is None:
        return "3d_fullres", "one stage, as nothing is known of the labels' sizes"
    across, searched = label.thickness_mm / min(single.spacing), _searched(planner, coarse)
    thinnest = f"'{planner.fingerprint.labels.called(label.value)}' {across:.1f} voxels across"
    length = Length(seconds=planner.seconds)
    steps = min(
        planner.forecaster.forecast(coarse, length.share(coarse.time_share)).steps,
        planner.forecaster.after(coarse).forecast(fine, length.share(1 - coarse.time_share)).steps,
    )
    thickest, native = max(facts.thickness_mm for facts in planner.fingerprint.common_labels), planner.geometry.spacing
    objections = {
        f"it resolves the thinnest label well enough, with {thinnest}": across >= _THIN,
        "a second one would hardly be finer": min(single.spacing) < _FINER * min(fine.spacing),
        f"{searched:.0%} of a scan is near a label, so little can be skipped": searched > _SPARSE,
        "the labels are so small that a coarse stage would miss them": thickest < SPECK_VOXELS * native.min(),
        "the time is too short to train two": steps < _LEAST_STEPS,
    }
    if objection := next((text for text, holds in objections.items() if holds), None):
        slice_mm = np.median([case.spacing[planner.geometry.axis_order[0]] for case in planner.fingerprint.cases])
        if slice_mm > ANISOTROPY * native[1:].max() and (slices := label.thickness_mm / slice_mm) < _FEW_SLICES:
            return "2d", f"one stage, slice by slice: the thinnest label is only {slices:.1f} slices thick"
        return "3d_fullres", f"one stage: {objection}"
    return REFINE, f"a cascade: one stage would have {thinnest}, and only {searched:.0%} of a scan is near a label"
