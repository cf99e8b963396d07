"""A model folder: its folds' checkpoints, and the folder of a cascade's coarse stage."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import AutosegError, several
from autoseg.core.units import plural
from autoseg.networks.unet import UNet
from autoseg.nnunet.checkpoint import read_checkpoint
from autoseg.nnunet.plans import read_plans
from autoseg.plans.model import ModelSpec

_CHECKPOINTS = ("checkpoint_final.pth", "checkpoint_best.pth")


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    files: list[Path]
    model: ModelSpec
    networks: list[UNet]

    def __str__(self) -> str:
        folds = ", ".join(file.parent.name.removeprefix("fold_") for file in self.files)
        return f"{self.path.name}, {plural('fold', len(self.files))} {folds} ({self.files[0].name})"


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
        if inside := sorted(found.parent for depth in ("*", "*/*") for found in path.glob(f"{depth}/plans.json")):
            raise several(
                f"{path} is no model, but holds some. Choose one:", [f"-m {shlex.quote(str(p))}" for p in inside]
            )
        if (path / "plan.json").is_file():
            raise AutosegError(f"{path} is a workspace of autoseg. Give it with -w, not -m.")
        raise AutosegError(
            f"{path} is no exported model, and no model folder of nnU-Net v2, "
            "which holds plans.json, dataset.json and folds."
        )
    files = _checkpoints(path, folds)
    first = read_checkpoint(files[0])
    model = read_plans(path, first.configuration, first.mirror_axes or ())
    networks = [first.network(model), *(read_checkpoint(file).network(model) for file in files[1:])]
    return ModelFolder(path, files, model, networks)


def _checkpoints(path: Path, folds: Sequence[str] | None) -> list[Path]:
    """Returns the numbered folds' checkpoints, or else that of `all`. The best stand in for unpublished final ones."""
    for name in _CHECKPOINTS:
        found = {file.parent.name.removeprefix("fold_"): file for file in sorted(path.glob(f"fold_*/{name}"))}
        wanted = folds or [fold for fold in found if fold.isdecimal()] or ["all"]
        if set(wanted) <= set(found):
            return [found[fold] for fold in wanted]
    which = f"each of the folds {', '.join(folds)}" if folds else "any fold"
    raise AutosegError(f"{path} has neither {' nor '.join(_CHECKPOINTS)} in {which}. Let nnU-Net finish training.")
