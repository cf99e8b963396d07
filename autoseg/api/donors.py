"""The trained network that fine-tuning starts from."""

from pathlib import Path

from autoseg.errors import AutosegError
from autoseg.inference.ensemble import choose_runs, current_selection
from autoseg.nnunet.folder import open_stages
from autoseg.plans.plan import Init
from autoseg.storage.archive import is_archive, open_archive
from autoseg.storage.files import file_digest
from autoseg.storage.model import load_network
from autoseg.storage.workspace import Run, Workspace
from autoseg.trainers.transfer import Donor


def open_donor(path: Path) -> Donor:
    """The first fold of an exported model, a workspace's model, or nnU-Net's; or one fold's own folder."""
    if is_archive(path):
        with open_archive(path) as (_, members):
            return _of_run(members[0][0])
    if Run(path).model_file.is_file():
        return _of_run(Run(path))
    if (space := Workspace(path)).plan_file.is_file():
        selection = current_selection(space)
        return _of_run(choose_runs(space, next(iter(selection.members)) if selection else None, None)[0])
    folder = open_stages(path, None)[0]
    return Donor(folder.model, folder.networks[0].state_dict(), file_digest(folder.files[0]))


def _of_run(run: Run) -> Donor:
    if (model := run.model()).configuration.saliency or model.configuration.is_split:
        raise AutosegError("A model of rstn or of compartments is several networks. Give --init one of a single one.")
    return Donor(model, load_network(model, run).state_dict(), file_digest(run.weights_file))


def describe_donor(path: Path, donor: Donor) -> Init:
    return Init(
        path=str(path.resolve()), network=donor.model.configuration.network, spacing=donor.model.configuration.spacing
    )
