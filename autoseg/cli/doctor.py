"""`autoseg doctor`."""

import autoseg
from autoseg.cli import Device


def doctor(device: Device = "auto") -> None:
    """Check this installation and its device, and print a block for a bug report."""
    autoseg.doctor(**locals())
