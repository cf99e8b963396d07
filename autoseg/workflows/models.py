"""The model that a user names: a workspace's, an exported one, or nnU-Net's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, file_digest
from autoseg.core.progress import say
from autoseg.inference.loading import load_predictor, nnunet_predictor
from autoseg.inference.predictor import CasePredictor
from autoseg.inference.segmenting import Pipeline
from autoseg.nnunet.folder import open_stages
from autoseg.plans.configuration import Precision
from autoseg.plans.selection import ComponentFilter
from autoseg.runtime.devices import Runtime, memory_guard
from autoseg.runtime.machine import available_kind, describe
from autoseg.storage.archive import is_archive, open_archive
from autoseg.storage.runs import choose_runs, current_selection, selected_runs
from autoseg.storage.workspace import Run, Workspace, find_workspace
from autoseg.workflows.arguments import Folds, PathLike, one_of, parse_folds, to_path


@dataclass(frozen=True)
class Chosen:
    members: list[list[Run]]  # each one's folds
    postprocessing: Sequence[ComponentFilter] = ()
    fast: bool = False

    def __str__(self) -> str:
        names = (f"{r[0].configuration}, fold{'s' * (len(r) > 1)} {', '.join(x.fold for x in r)}" for r in self.members)
        return ", and ".join(names)


def choose(space: Workspace, config: str | None, folds: Folds | None, verb: str) -> Chosen:
    names = None if folds is None else parse_folds(folds)
    if selection := None if config else current_selection(space):
        chosen = Chosen(selected_runs(space, selection, names), selection.postprocessing, selection.fast)
    else:
        chosen = Chosen([choose_runs(space, config, names)])
    say(f"{verb} {chosen}{', as selected' * bool(selection)}{', with postprocessing' * bool(chosen.postprocessing)}.")
    if saliency := chosen.members[0][0].model().configuration.saliency:
        say(f"Its masks hold '{saliency.label}' alone.")
    return chosen


def load_pipeline(
    *,
    workspace: PathLike | None,
    model: PathLike | None,
    config: str | None,
    folds: Folds | None,
    device: str,
    tta: bool,
    fast: bool | None,
    precision: str,
) -> Pipeline:
    wanted = one_of("precision", precision, Literal["auto", Precision])
    names = None if folds is None else parse_folds(folds)
    if model is not None and (workspace is not None or config is not None):
        raise AutosegError("-m names the model by itself. Leave out -w and --config.")
    origin, kind = find_workspace(workspace) if model is None else to_path(model), available_kind(device)

    def runtime() -> Runtime:
        return Runtime.of(describe(kind) if wanted == "auto" else describe(kind).replace(precision=wanted))

    def pipeline(predictors: Sequence[CasePredictor], files: Sequence[Path], chosen: Chosen) -> Pipeline:
        hurried = chosen.fast if fast is None else fast
        if hurried and chosen.fast:
            say("It runs fewer tiles, which lost no Dice in validation. --no-fast runs them all.")
        predictors = [predictor.with_speed(mirror=tta, fast=hurried) for predictor in predictors]
        stages = [stage for predictor in predictors for stage in (predictor.stage, predictor.coarse) if stage]
        settings = [(stage.model, stage.window) for stage in stages], [predictor.roi for predictor in predictors]
        maker = digest(list(map(file_digest, files)), settings, chosen.postprocessing, hurried, wanted)
        return Pipeline(predictors, chosen.postprocessing, maker)

    def own(chosen: Chosen) -> Pipeline:
        files = [run.weights_file for runs in chosen.members for run in runs]
        return pipeline([load_predictor(runs, runtime()) for runs in chosen.members], files, chosen)

    with memory_guard("Use fewer --folds, or another --device."):
        if isinstance(origin, Workspace):
            return replace(own(choose(origin, config, names, "Predicting with")), dataset=origin.plan().dataset)
        if is_archive(origin):
            with open_archive(origin) as (manifest, members):
                if missing := [
                    fold for fold in names or () if any(fold not in own for own in manifest.members.values())
                ]:
                    raise AutosegError(f"{origin} has no fold {missing[0]}. Leave out --folds.")
                members = [[run for run in runs if not names or run.fold in names] for runs in members]
                chosen = Chosen(members, manifest.postprocessing, manifest.fast)
                say(f"Predicting with {origin.name}: {chosen}.")
                return own(chosen)
        stages = open_stages(origin, names)
        say(f"Predicting with {', after '.join(map(str, stages))}.")
        return pipeline([nnunet_predictor(stages, runtime())], [f for stage in stages for f in stage.files], Chosen([]))
