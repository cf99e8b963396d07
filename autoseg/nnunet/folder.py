"""A model folder: its folds' checkpoints, and the folder of a cascade's coarse stage."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import AutosegError, several
from autoseg.core.progress import warn
from autoseg.core.units import plural
from autoseg.networks.backbone import Backbone
from autoseg.nnunet.checkpoint import read_checkpoint
from autoseg.nnunet.plans import read_plans
from autoseg.nnunet.trainers import check_trainer
from autoseg.nnunet.zips import model_folders
from autoseg.plans.model import ModelSpec

_FINAL, _BEST = "checkpoint_final.pth", "checkpoint_best.pth"


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    files: list[Path]
    model: ModelSpec
    networks: list[Backbone]
    trainers: list[str]

    def __str__(self) -> str:
        folds = ", ".join(file.parent.name.removeprefix("fold_") for file in self.files)
        names = " and ".join(dict.fromkeys(file.name for file in self.files))
        return f"{self.path.name}, {plural('fold', len(self.files))} {folds} ({names})"

    def check_trainers(self) -> None:
        for trainer, file in zip(self.trainers, self.files, strict=True):
            check_trainer(trainer, file)


def open_stages(path: Path, folds: Sequence[str] | None) -> list[ModelFolder]:
    """Returns the model in that folder, or in that one fold's, and then its coarse stage if it has one."""
    path = path.resolve() if path.name in ("", "..") else path.absolute()
    if path.name.startswith("fold_") and not folds and path.is_dir():
        path, folds = path.parent, [path.name.removeprefix("fold_")]
    stages = [fine := _open(path, folds)]
    if previous := fine.model.configuration.previous_stage:
        beside = path.with_name(f"{path.name.rpartition('__')[0]}__{Path(previous).name}")
        if not (beside / "plans.json").is_file():
            raise AutosegError(f"{path} is a cascade, whose coarse stage must lie beside it: {beside} is missing.")
        stages.append(coarse := _open(beside, folds))
        if coarse.model.configuration.previous_stage or coarse.model.labels != fine.model.labels:
            raise AutosegError(
                f"{beside} has other labels than {path.name}, or is a cascade too. Run them with nnU-Net."
            )
    return stages


def _open(path: Path, folds: Sequence[str] | None) -> ModelFolder:
    if not (path / "plans.json").is_file():
        if inside := model_folders(path):
            raise several(
                f"{path} is no model, but holds some. Choose one:", [f"-m {shlex.quote(str(p))}" for p in inside]
            )
        if (path / "plan.json").is_file():
            raise AutosegError(f"{path} is a workspace of autoseg. Give it with -w, not -m.")
        raise AutosegError(
            f"{path} is no exported model, and no model folder of nnU-Net v2, "
            "which holds plans.json, dataset.json and folds."
        )
    files, model, networks, trainers = _checkpoints(path, folds), None, [], []
    for checkpoint in map(read_checkpoint, files):
        model = model or read_plans(path, checkpoint.configuration, checkpoint.mirror_axes or ())
        networks.append(checkpoint.network(model))
        trainers.append(checkpoint.trainer)
    assert model
    return ModelFolder(path, files, model, networks, trainers)


def _checkpoints(path: Path, folds: Sequence[str] | None) -> list[Path]:
    """Returns the numbered folds' checkpoints, or else that of `all`. A best one stands in for a missing final one."""
    found = {
        file.parent.name.removeprefix("fold_"): file for name in (_BEST, _FINAL) for file in path.glob(f"fold_*/{name}")
    }
    wanted = folds or sorted(fold for fold in found if fold.isdecimal()) or ["all"]
    if not set(wanted) <= set(found):
        which = f"each of the folds {', '.join(folds)}" if folds else "any fold"
        raise AutosegError(f"{path} has neither {_FINAL} nor {_BEST} in {which}. Let nnU-Net finish training.")
    files = [found[fold] for fold in wanted]
    if len({file.name for file in files}) > 1:
        for file in files:
            if file.name == _BEST:
                warn(f"{file.parent} may be unfinished: it has only {_BEST}, which is used. --folds leaves it out.")
    for folder in sorted(path.glob("fold_[0-9]*/")):
        if not folds and folder.name.removeprefix("fold_") not in found:
            warn(f"{folder} has neither {_FINAL} nor {_BEST}, and is left out.")
    return files
