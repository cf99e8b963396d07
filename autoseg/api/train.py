"""`autoseg train`."""

from time import monotonic

from autoseg.core.errors import AutosegError
from autoseg.core.progress import say
from autoseg.core.units import parse_duration
from autoseg.plans.model import Outcome
from autoseg.plans.plan import Length
from autoseg.runtime.devices import memory_guard
from autoseg.runtime.machine import available_kind
from autoseg.storage.workspace import find_workspace
from autoseg.trainers.assignment import follow
from autoseg.trainers.distributed import join
from autoseg.workflows.arguments import Folds, PathLike, parse_folds
from autoseg.workflows.replanning import SMALLER, TrainingRequest
from autoseg.workflows.training import train_folds


def train(
    fold: Folds,
    *,
    workspace: PathLike | None = None,
    config: str | None = None,
    label: str | None = None,
    device: str = "auto",
    time: str | float | None = None,
    steps: int | None = None,
    seed: int = 0,
    init: PathLike | None = None,
    continue_: bool = False,
    started: float | None = None,
    suggest: bool = True,
) -> dict[str, Outcome]:
    """Trains and validates each fold in turn, or resumes it, and returns the outcomes by fold.

    `fold` is a number, several, or "all" for every case with no validation. `time` or `steps` replace the
    plan's length, and cover a cascade's coarse stage if it is missing. `label` is the one that `rstn` serves.
    `init` is a model to start from; by default the plan's, if it has one. With `continue_`, each finished fold goes
    on from its own weights, on the dataset as it is now, and its earlier model moves to set-aside/.
    The first fold's time counts from `started`, on `time.monotonic`'s clock, or else from now.
    Under torchrun the processes share each batch, and only the first returns outcomes.
    """
    started = monotonic() if started is None else started
    folds = parse_folds(fold)
    stated = _stated_length(time, steps)
    if not 0 <= seed < 2**63:
        raise AutosegError(f"--seed must be a whole number from 0 to 2^63 - 1, not {seed}.")
    if continue_ and (init is not None or label is not None):
        raise AutosegError("--continue starts from the fold's own weights and labels. Leave out --init and --label.")
    kind = available_kind(device)
    with join(kind) as dist, memory_guard(SMALLER):
        if not dist.is_main:
            follow(dist)
            return {}
        space = find_workspace(workspace)
        request = TrainingRequest(folds, config, label, stated, init, continue_)
        outcomes = train_folds(space, request, kind, dist, seed, started)
    if suggest:
        say(f"Next: autoseg predict -i SCANS -o MASKS{space.option}" + (f" --config {config}" if config else ""))
    return outcomes


def _stated_length(time: str | float | None, steps: int | None) -> Length | None:
    if time is not None and steps is not None:
        raise AutosegError("Give --time or --steps, not both.")
    if steps is not None and steps < 1:
        raise AutosegError(f"--steps must be 1 or more, not {steps}.")
    if time is not None:
        return Length(seconds=parse_duration(time))
    return Length(steps=steps) if steps else None
