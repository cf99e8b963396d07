"""`autoseg status`."""

import autoseg
from autoseg.cli import Workspace


def status(workspace: Workspace = None) -> None:
    """Show what is trained, its scores, and the next command."""
    autoseg.status(**locals())
