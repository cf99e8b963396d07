"""Where the labels of some masks get their names from."""

from pathlib import Path

from autoseg.core.progress import say
from autoseg.datasets.description import read_description
from autoseg.datasets.layouts import find_description
from autoseg.plans.labels import Labels
from autoseg.storage.workspace import find_workspace
from autoseg.workflows.arguments import PathLike, to_path


def known_labels(workspace: PathLike | None, dataset_json: PathLike | None, masks: Path) -> Labels | None:
    """Returns the labels of that workspace or file, or else of a dataset.json beside the masks' folder."""
    if dataset_json is not None:
        return read_description(to_path(dataset_json))[1]
    if workspace is not None:
        return find_workspace(workspace).plan().labels
    if path := find_description((masks if masks.is_dir() else masks.parent).absolute().parent):
        say(f"Taking the labels' names and regions from {path}.")
        return read_description(path)[1]
    return None
