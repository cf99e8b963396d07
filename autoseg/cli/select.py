"""`autoseg select`."""

import autoseg
from autoseg.cli import Device, Workspace


def select(workspace: Workspace = None, device: Device = "auto") -> None:
    """Choose the best model, or pair of models, and its postprocessing by the validation folds."""
    autoseg.select(**locals())
