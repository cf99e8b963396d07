"""`autoseg report`."""

from pathlib import Path

from autoseg.core.files import write_bytes
from autoseg.core.progress import say
from autoseg.reports.html import render
from autoseg.storage.results import check_replaceable
from autoseg.storage.workspace import find_workspace
from autoseg.workflows.arguments import PathLike, to_path
from autoseg.workflows.reporting import WorkspacePage


def report(output: PathLike | None = None, *, workspace: PathLike | None = None, test: bool = False) -> Path:
    """Writes one self-contained page on a workspace, by default as its report.html, and returns its path.

    With `test`, it also predicts the dataset's test set, and writes its scores into the page and test.json.
    """
    space = find_workspace(workspace)
    path = space.root / "report.html" if output is None else to_path(output)
    check_replaceable(path, "html")
    write_bytes(path, render(space.plan().name, WorkspacePage(space).sections(test=test)))
    say(f"Wrote {path}.")
    return path
