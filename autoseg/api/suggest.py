"""`autoseg suggest`."""

from autoseg.core.errors import AutosegError, first_few, several
from autoseg.core.progress import say
from autoseg.core.units import counted
from autoseg.reports.tables import new_table, show
from autoseg.storage.drafts import Drafts
from autoseg.storage.workspace import find_workspace
from autoseg.workflows.arguments import Folds, PathLike, to_path
from autoseg.workflows.copies import KnownScans, planned_identities, read_identities
from autoseg.workflows.models import ModelRequest
from autoseg.workflows.project import open_dataset_of
from autoseg.workflows.suggesting import Suggesting, Suggestion
from autoseg.workflows.unlabelled import find_unlabelled


def suggest(
    scans: PathLike | None = None,
    *,
    workspace: PathLike | None = None,
    count: int = 5,
    config: str | None = None,
    folds: Folds | None = None,
    device: str = "auto",
    tta: bool = True,
    fast: bool | None = None,
) -> list[Suggestion]:
    """Writes a draft for each unlabelled scan into the workspace's drafts/, and returns them, the most useful first.

    The scans are the dataset's, or those in `scans`, and never a test set's. The first `count` are printed.
    A draft that the user has corrected is left as it is, and is not ranked. The other options are `predict`'s.
    A scan that fails does not stop the others: the error, which names every such scan, is raised at the end.
    """
    if count < 1:
        raise AutosegError(f"--count must be 1 or more, not {count}.")
    if (source := None if scans is None else to_path(scans)) and not source.exists():
        raise AutosegError(f"{source} does not exist. Give a scan, or a folder of scans.")
    space = find_workspace(workspace)
    dataset, fingerprint = open_dataset_of(space), space.fingerprint()
    unlabelled = find_unlabelled(dataset, space.plan(), source, fingerprint.groups_file)
    if unlabelled.left_out:
        say(f"Left out, as they or their patients are for testing: {first_few(unlabelled.left_out)}.")
    if not unlabelled.scans and not unlabelled.problems:
        raise AutosegError(f"{source or dataset.root} has no scan that is left to label. Give others with -i.")
    pipeline = ModelRequest(space.root, None, config, folds, device, tta, fast).load()
    with space.lock("drafts", wait=True):
        tested = read_identities(unlabelled.tested, dataset.channels, space.cache)
        known = KnownScans(planned_identities(fingerprint), tested)
        suggesting = Suggesting(space, dataset, fingerprint, known, pipeline, Drafts(space), source)
        suggestions, problems = suggesting.suggest(unlabelled)
    if suggestions:
        table = new_table("label next", "uncertainty", "novelty", "scan", "warning")
        for row in suggestions[:count]:
            table.add_row(row.case, f"{row.uncertainty:.2f}", f"{row.novelty:.2f}", str(row.scan), row.warning)
        show(table)
        say(f"{space.drafts} has {counted(len(suggestions), 'draft')}, and their order in ranking.csv.")
        say(f"Next: correct the first few in 3D Slicer or ITK-SNAP, and run `autoseg accept{space.option}`.")
    if problems:
        raise several(f"No draft was made for {counted(len(problems), 'scan')}:", problems, most=len(problems))
    return suggestions
