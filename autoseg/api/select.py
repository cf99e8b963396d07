"""`autoseg select`."""

from collections.abc import Sequence

from autoseg.core.files import write_json
from autoseg.core.progress import say
from autoseg.plans.selection import Selection
from autoseg.reports.tables import print_selection
from autoseg.runtime.machine import available_kind
from autoseg.storage.workspace import find_workspace
from autoseg.workflows.arguments import PathLike
from autoseg.workflows.project import open_project
from autoseg.workflows.selecting import make_selection


def select(*, workspace: PathLike | None = None, device: str = "auto", among: Sequence[str] = ()) -> Selection:
    """Chooses a configuration, or a pair of them, and a postprocessing by the validation folds, for `predict`.

    It weighs the configurations named in `among`, or else all.
    """
    kind = available_kind(device)
    project = open_project(find_workspace(workspace))
    space, selection = project.space, make_selection(project, kind, among)
    write_json(space.selection_file, selection)
    print_selection(selection, space.run(next(iter(selection.members)), selection.folds[0]).model().labels)
    say(f"Wrote {space.selection_file}.\nNext: autoseg predict -i SCANS -o MASKS{space.option}")
    return selection
