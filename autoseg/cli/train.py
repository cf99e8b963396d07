"""`autoseg train`."""

from time import monotonic
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import Device, Init, Time, Workspace


def train(
    fold: Annotated[
        str, Option(metavar="N[,N...]|all", help="Folds, or `all`: one model on every case, without validation.")
    ],
    workspace: Workspace = None,
    config: Annotated[str | None, Option(metavar="NAME", help="A configuration. Default: the plan's own.")] = None,
    label: Annotated[str | None, Option(metavar="NAME", help="The label for rstn. Default: the smallest.")] = None,
    device: Device = "auto",
    time: Time = None,
    steps: Annotated[int | None, Option(metavar="N", help="Train for this many steps, not for a time.")] = None,
    seed: Annotated[int, Option(metavar="N", help="With --steps, a run repeats bit for bit on one CPU.")] = 0,
    init: Init = None,
    continue_: Annotated[
        bool, Option("--continue", help="Go on from the finished fold, on the dataset as it is now.")
    ] = False,
) -> None:
    """Train and validate folds. The same command resumes a run that was stopped."""
    started = monotonic()  # before torch is imported, which is part of the user's time
    autoseg.train(**locals())
