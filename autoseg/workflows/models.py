"""The model that a user names: a workspace's, an exported one, or nnU-Net's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, file_digest
from autoseg.core.progress import say, warn
from autoseg.inference.loading import load_predictor, nnunet_predictor
from autoseg.inference.predictor import CasePredictor
from autoseg.inference.screening import joined
from autoseg.inference.segmenting import Pipeline
from autoseg.nnunet.folder import ModelFolder
from autoseg.plans.configuration import Precision
from autoseg.plans.provenance import History
from autoseg.plans.selection import sparing_lesions
from autoseg.runtime.devices import Runtime, memory_guard
from autoseg.runtime.machine import available_kind, describe
from autoseg.storage.archive import is_archive, open_archive
from autoseg.storage.runs import Chosen, choose_model, current_selection
from autoseg.storage.validity import Validity
from autoseg.storage.workspace import Run, find_workspace
from autoseg.workflows.arguments import Folds, PathLike, one_of, parse_folds, to_path
from autoseg.workflows.foreign import ForeignRequest, is_foreign


def choose(validity: Validity, config: str | None, folds: Folds | None, verb: str) -> Chosen:
    """Returns the model of a workspace that `predict` uses, and says which it is."""
    selection = None if config else current_selection(validity)
    chosen = choose_model(validity, selection, config, None if folds is None else parse_folds(folds))
    how = ", as selected, with postprocessing" if chosen.postprocessing else ", as selected"
    say(f"{verb} {chosen}{how if selection else ''}.")
    _note_served(chosen)
    return chosen


def _note_served(chosen: Chosen) -> None:
    if label := chosen.members[0][0].model().configuration.served_label:
        warn(f"Its masks hold '{label}' alone.")


@dataclass(frozen=True)
class ModelRequest:
    """The options of `predict` that name a model and say how it runs."""

    workspace: PathLike | None = None
    model: PathLike | None = None
    config: str | None = None
    folds: Folds | None = None
    device: str = "auto"
    tta: bool = True
    fast: bool | None = None
    precision: str = "auto"
    exact: bool = False
    orientation: str | None = None
    labels: str | Sequence[str] | None = None
    trust_trainer: bool = False

    def load(self) -> Pipeline:
        names = None if self.folds is None else parse_folds(self.folds)
        path = None if self.model is None else to_path(self.model)
        foreign = path if path and is_foreign(path) else None
        if path and (self.workspace is not None or (self.config is not None and not foreign)):
            raise AutosegError("-m names the model by itself. Leave out -w and --config.")
        if not foreign and (self.orientation is not None or self.labels is not None):
            raise AutosegError("--orientation and --labels are for models that nnU-Net trained. Leave them out.")
        with memory_guard("Use fewer --folds, or another --device."):
            if foreign:
                options = self.config, names, self.orientation, self.labels, self.trust_trainer
                return ForeignRequest(foreign, *options, self._of_folders).load()
            if path and is_archive(path):
                return self._of_archive(path, names)
            if path:  # such as a fold that was set aside
                say(f"Predicting with the fold in {path}.")
                _note_served(chosen := Chosen([[Run(path)]]))
                return self._of_runs(chosen)
            space = find_workspace(self.workspace)
            chosen = choose(Validity(space), self.config, names, "Predicting with")
            return replace(self._of_runs(chosen), space=space)

    @property
    def _precision(self) -> str:
        return one_of("precision", self.precision, Literal["auto", Precision])

    def _runtime(self) -> Runtime:
        device = describe(available_kind(self.device))
        return Runtime.of(device if self._precision == "auto" else device.replace(precision=self._precision))

    def _of_archive(self, path: Path, folds: Sequence[str] | None) -> Pipeline:
        with open_archive(path) as (manifest, members):
            for fold in folds or ():
                if any(fold not in held for held in manifest.members.values()):
                    raise AutosegError(f"{path} has no fold {fold}. Leave out --folds.")
            members = [[run for run in runs if not folds or run.fold in folds] for runs in members]
            chosen = Chosen(
                members, sparing_lesions(manifest.postprocessing, members[0][0].model().learnt), manifest.fast
            )
            say(f"Predicting with {path.name}: {chosen}.")
            _note_served(chosen)
            return self._of_runs(chosen)

    def _of_folders(self, stages: Sequence[ModelFolder]) -> Pipeline:
        files = [file for stage in stages for file in stage.files]
        return self._pipeline([nnunet_predictor(stages, self._runtime())], files, Chosen([]))

    def _of_runs(self, chosen: Chosen) -> Pipeline:
        files = [run.weights_file for runs in chosen.members for run in runs]
        return self._pipeline([load_predictor(runs, self._runtime()) for runs in chosen.members], files, chosen)

    def _pipeline(self, predictors: Sequence[CasePredictor], files: Sequence[Path], chosen: Chosen) -> Pipeline:
        fast = (chosen.fast and not self.exact) if self.fast is None else self.fast
        if fast and chosen.fast:
            say("It runs fewer tiles, which lost no Dice in validation. --no-fast runs them all.")
        shortcuts = {"coarse_to_fine": not self.exact, "int8": not self.exact and self._precision == "auto"}
        predictors = [predictor.with_speed(mirror=self.tta, fast=fast, **shortcuts) for predictor in predictors]
        stages = [stage for predictor in predictors for stage in (predictor.stage, predictor.coarse) if stage]
        settings = [(stage.model, stage.window) for stage in stages], [predictor.roi for predictor in predictors]
        maker = digest(list(map(file_digest, files)), settings, chosen.postprocessing, fast, self._precision)
        maker = digest(maker, "exact") if self.exact else maker
        records = [run.provenance() for runs in chosen.members for run in runs]
        envelope = joined([record.envelope for record in records if record and record.envelope])
        history = History(trainings=tuple(seen for record in records if record for seen in record.history.trainings))
        return Pipeline(predictors, chosen.postprocessing, maker, envelope=envelope, history=history)
