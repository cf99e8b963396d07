"""Predictors from trained folds."""

from collections.abc import Sequence

from torch import nn

from autoseg.inference.predictor import CasePredictor
from autoseg.inference.stage import Stage
from autoseg.nnunet.folder import ModelFolder
from autoseg.plans.model import ModelSpec, RoiRule
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import load_network
from autoseg.storage.workspace import Run


def load_stage(runs: Sequence[Run], runtime: Runtime) -> Stage:
    model = runs[0].model()
    return _stage(model, [load_network(model, run) for run in runs], runtime)


def _stage(model: ModelSpec, networks: Sequence[nn.Module], runtime: Runtime) -> Stage:
    for network in networks:
        runtime.place(network)
    return Stage(model, networks, runtime)


def nnunet_predictor(stages: Sequence[ModelFolder], runtime: Runtime) -> CasePredictor:
    fine, *coarse = (_stage(folder.model, folder.networks, runtime) for folder in stages)
    return CasePredictor(fine, coarse[0] if coarse else None)


def load_predictor(runs: Sequence[Run], runtime: Runtime) -> CasePredictor:
    """Loads finished folds of one family, none of them stale. Each stage averages its folds."""
    stage = load_stage(runs, runtime)
    if not (previous := [parent for run in runs if (parent := run.previous())]):
        return CasePredictor(stage)
    roi = _widest([run.roi_rule() for run in runs]) if runs[0].region_file.exists() else None
    return CasePredictor(stage, load_stage(previous, runtime), roi)


def _widest(rules: Sequence[RoiRule]) -> RoiRule:
    dilations = [rule.dilation_mm or 0 for rule in rules]
    return RoiRule(
        body_level=min(rule.body_level or 0 for rule in rules) or None,
        dilation_mm=max(dilations) if all(dilations) else None,
        class_weights=None,
    )
