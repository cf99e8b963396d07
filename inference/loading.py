"""Predictors from trained folds."""

from collections.abc import Sequence

from autoseg.inference.predictor import Predictor
from autoseg.inference.stage import Stage
from autoseg.networks.devices import Runtime
from autoseg.plans.handover import CandidateRegion
from autoseg.plans.model import Region
from autoseg.storage.model import load_network
from autoseg.storage.workspace import Run


def load_stage(runs: Sequence[Run], runtime: Runtime, *, mirror: bool = True) -> Stage:
    model = runs[0].model()
    networks = [load_network(model, run) for run in runs]
    for network in networks:
        runtime.place(network)
    return Stage(model, networks, runtime, mirror)


def load_predictor(runs: Sequence[Run], runtime: Runtime, *, mirror: bool = True) -> Predictor:
    """For finished folds of one family, none of them stale. Each stage averages its folds."""
    stage = load_stage(runs, runtime, mirror=mirror)
    if not (previous := [parent for run in runs if (parent := run.previous())]):
        return Predictor(stage)
    region = None
    if isinstance(stage.model.configuration.handover, CandidateRegion):
        region = _widest([run.region() for run in runs])
    return Predictor(stage, load_stage(previous, runtime, mirror=mirror), region)


def _widest(regions: Sequence[Region]) -> Region:
    dilations = [region.dilation_mm or 0 for region in regions]
    return Region(
        body_level=min(region.body_level or 0 for region in regions) or None,
        dilation_mm=max(dilations) if all(dilations) else None,
        class_weights=None,
    )
