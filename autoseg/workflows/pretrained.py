"""The trained network that fine-tuning starts from."""

from pathlib import Path
from typing import Literal

import safetensors.torch

from autoseg.core.errors import AutosegError
from autoseg.core.files import file_digest, read_json, write_json
from autoseg.core.record import Record
from autoseg.nnunet.folder import open_stages
from autoseg.plans.model import ModelSpec
from autoseg.plans.plan import Init
from autoseg.storage.archive import is_archive, open_archive
from autoseg.storage.model import load_network, save_tensors
from autoseg.storage.runs import choose_runs, current_selection
from autoseg.storage.workspace import Run, Workspace
from autoseg.trainers.transfer import PretrainedWeights


class _Kept(Record):
    format_version: Literal[1] = 1
    model: ModelSpec


def open_pretrained(path: Path, into: Workspace) -> PretrainedWeights:
    """Opens the first fold of an exported model, a workspace's model, or nnU-Net's; or one fold's own folder."""
    pretrained = _open(path)
    if any(file_digest(run.weights_file) == pretrained.digest for run in into.runs() if run.finished):
        raise AutosegError(f"{path} has seen the cases that {into.root} validates on. Fine-tune it on other cases.")
    return pretrained


def _open(path: Path) -> PretrainedWeights:
    if is_archive(path):
        with open_archive(path) as (_, members):
            return _of_run(members[0][0])
    if Run(path).model_file.is_file():
        return _of_run(Run(path))
    if (space := Workspace(path)).plan_file.is_file():
        selection = current_selection(space)
        return _of_run(choose_runs(space, next(iter(selection.members)) if selection else None, None)[0])
    folder = open_stages(path, None)[0]
    return PretrainedWeights(folder.model, folder.networks[0].state_dict(), file_digest(folder.files[0]))


def _of_run(run: Run) -> PretrainedWeights:
    if not (model := run.model()).configuration.is_single_network:
        raise AutosegError("That model is several networks. Give --init a model of a single network.")
    return PretrainedWeights(model, load_network(model, run).state_dict(), file_digest(run.weights_file))


def describe_pretrained(pretrained: PretrainedWeights) -> Init:
    config = pretrained.model.configuration
    return Init(weights=pretrained.digest, network=config.network, spacing=config.spacing)


def store_pretrained(space: Workspace, pretrained: PretrainedWeights) -> None:
    """Copies the weights into the workspace, so that every fold starts alike, whatever becomes of the original."""
    save_tensors(space.root / "init" / f"{pretrained.digest}.safetensors", pretrained.weights, {"format_version": "1"})
    write_json(space.root / "init" / f"{pretrained.digest}.json", _Kept(model=pretrained.model))


def stored_pretrained(space: Workspace, init: Init) -> PretrainedWeights:
    path = space.root / "init" / f"{init.weights}.json"
    weights = safetensors.torch.load_file(path.with_suffix(".safetensors"))
    return PretrainedWeights(read_json(path, _Kept).model, weights, init.weights)
