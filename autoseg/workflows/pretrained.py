"""The trained network that fine-tuning starts from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import safetensors.torch

from autoseg.core.errors import AutosegError
from autoseg.core.files import file_digest, read_json, write_json
from autoseg.core.progress import warn
from autoseg.core.record import Record
from autoseg.plans.model import ModelSpec
from autoseg.plans.plan import Init
from autoseg.plans.provenance import History, Round
from autoseg.storage.archive import is_archive, open_archive
from autoseg.storage.model import load_network, save_tensors
from autoseg.storage.runs import choose_runs, current_selection
from autoseg.storage.validity import NO_RECORD, Validity
from autoseg.storage.workspace import Run, Workspace
from autoseg.trainers.transfer import PretrainedWeights
from autoseg.workflows.foreign import is_foreign, open_foreign


@dataclass(frozen=True)
class Start(PretrainedWeights):
    """Weights to start from, with what they have been trained on."""

    history: History = field(default_factory=lambda: History(complete=False))
    continues: str | None = None  # their family, if a fold goes on from its own weights
    rounds: tuple[Round, ...] = ()  # that made those


class _Kept(Record):
    format_version: Literal[1] = 1
    model: ModelSpec
    history: History = History(complete=False)


def open_pretrained(path: Path, into: Workspace) -> Start:
    """Opens the first fold of an exported model, a workspace's model, or nnU-Net's; or one fold's own folder."""
    pretrained = _open(path)
    if any(file_digest(run.weights_file) == pretrained.digest for run in into.runs() if run.finished):
        raise AutosegError(
            f"{path} has seen the cases that {into.root} validates on. "
            "Fine-tune it on other cases, or use `train --continue`."
        )
    if not pretrained.history.complete:
        warn(f"{path} has no record of the cases that it was trained on. {NO_RECORD}")
    return pretrained


def _open(path: Path) -> Start:
    if is_archive(path) and not is_foreign(path):
        with open_archive(path) as (_, members):
            return start_from(members[0][0])
    if Run(path).model_file.is_file():
        return start_from(Run(path))
    if (space := Workspace(path)).plan_file.is_file():
        selection = current_selection(validity := Validity(space))
        return start_from(choose_runs(validity, next(iter(selection.members)) if selection else None, None)[0])
    with open_foreign(path) as (folder, *_):
        return Start(folder.model, folder.networks[0].state_dict(), file_digest(folder.files[0]))


def start_from(run: Run) -> Start:
    if not (model := run.model()).configuration.is_single_network:
        raise AutosegError("That model is several networks. Give --init a model of a single network.")
    return Start(model, load_network(model, run).state_dict(), file_digest(run.weights_file), run.history())


def describe_pretrained(pretrained: Start) -> Init:
    config = pretrained.model.configuration
    return Init(weights=pretrained.digest, network=config.network, spacing=config.spacing)


def store_pretrained(space: Workspace, pretrained: Start) -> None:
    """Copies the weights into the workspace, so that every fold starts alike, whatever becomes of the original."""
    save_tensors(space.root / "init" / f"{pretrained.digest}.safetensors", pretrained.weights, {"format_version": "1"})
    write_json(
        space.root / "init" / f"{pretrained.digest}.json", _Kept(model=pretrained.model, history=pretrained.history)
    )


def stored_pretrained(space: Workspace, digest: str) -> Start:
    path = space.root / "init" / f"{digest}.json"
    weights = safetensors.torch.load_file(path.with_suffix(".safetensors"))
    kept = read_json(path, _Kept)
    return Start(kept.model, weights, digest, kept.history)
