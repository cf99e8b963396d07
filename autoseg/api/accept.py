"""`autoseg accept`."""

from collections.abc import Sequence
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few, several, unknown
from autoseg.core.progress import say, warn
from autoseg.core.units import counted
from autoseg.datasets.scans import name_of
from autoseg.reports.tables import show
from autoseg.storage.drafts import Drafts
from autoseg.storage.runs import continue_command
from autoseg.storage.validity import Validity
from autoseg.storage.workspace import find_workspace
from autoseg.workflows.accepting import Accepting
from autoseg.workflows.arguments import PathLike
from autoseg.workflows.project import open_dataset_of


def accept(
    cases: str | Sequence[str] | None = None, *, workspace: PathLike | None = None, unchanged: bool = False
) -> dict[str, Path]:
    """Adds the corrected drafts to the dataset, in the form of its other labels, and returns their paths by case.

    `cases` are names, or drafts' files; by default all. With `unchanged`, those named are right as they are:
    untouched, empty, or the same as another patient's labels.
    A draft that fails does not stop the others: the error, which names every such draft, is raised at the end.
    """
    given = [cases] if isinstance(cases, str) else list(cases or ())
    if unchanged and not given:
        raise AutosegError("--unchanged needs the names of the cases whose drafts you have found to be right.")
    space, added, problems = find_workspace(workspace), {}, []
    with space.lock("drafts", wait=True):
        drafts = Drafts(space)
        if strangers := [
            str(path) for name, paths in drafts.files.items() if name not in drafts.records for path in paths
        ]:
            remedy = f"Name each after its case, and run `autoseg suggest{space.option}` if that has no draft yet."
            warn(f"Left out, as no draft has their names: {first_few(strangers)}. {remedy}")
        if not drafts.records:
            raise AutosegError(f"{space.drafts} holds no drafts. Run `autoseg suggest{space.option}`.")
        dataset, known = open_dataset_of(space), [name for name in drafts.files if name in drafts.records]
        done = {case.name: case.label for case in dataset.cases if case.name not in known}
        names = list(dict.fromkeys(text if text in (*known, *done) else name_of(Path(text)) for text in given))
        if stranger := next((name for name in names if name not in (*known, *done)), None):
            raise unknown("draft", stranger, known) if known else AutosegError(f"{stranger} has no draft.")
        accepting, untouched = Accepting(space, space.plan(), dataset, drafts), []
        for name in names or filter(drafts.saved, known):
            if name in done:
                show(f"{name} is already labelled, in {done[name]}.")
                continue
            try:
                if path := accepting.accept(drafts.records[name], unchanged=unchanged):
                    added[name] = path
                else:
                    untouched.append(name)
            except AutosegError as error:
                problems.append(str(error))
    for name, path in added.items():
        show(f"{name} is labelled, in {path}.")
    if untouched:
        remedy = f"If one is right as it is, run `autoseg accept{space.option} --unchanged CASE`."
        (problems.append if names else warn)(f"No voxel was changed in the drafts of {first_few(untouched)}. {remedy}")
    if problems:
        raise several(f"Not every draft could become a label ({counted(len(added), 'draft')} did):", problems)
    if not added and not names:
        warn(f"No corrected draft waits in {space.drafts}, so the dataset is as it was.")
    if command := continue_command(Validity(space)):
        say(f"Next: {command}")
    return added
