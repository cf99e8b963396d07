"""`autoseg train`."""

import contextlib
from time import monotonic

from autoseg.core.errors import AutosegError, unknown
from autoseg.core.progress import say
from autoseg.core.units import parse_duration
from autoseg.plans.budget import Device, DeviceKind
from autoseg.plans.configuration import Configuration
from autoseg.plans.model import Outcome
from autoseg.plans.plan import Length, Plan
from autoseg.runtime.devices import memory_guard
from autoseg.runtime.machine import available_kind, describe, processor_name
from autoseg.storage.workspace import find_workspace
from autoseg.trainers.assignment import follow
from autoseg.trainers.distributed import DistributedContext, join
from autoseg.workflows.arguments import Folds, PathLike, parse_folds, to_path
from autoseg.workflows.pretrained import describe_pretrained, open_pretrained, store_pretrained, stored_pretrained
from autoseg.workflows.project import open_project
from autoseg.workflows.replanning import SMALLER, follow_memory, follow_request
from autoseg.workflows.stages import FoldTraining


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
    started: float | None = None,
    suggest: bool = True,
) -> dict[str, Outcome]:
    """Trains and validates each fold in turn, or resumes it, and returns the outcomes by fold.

    `fold` is a number, several, or "all" for every case with no validation. `time` or `steps` replace the
    plan's length, and cover a cascade's coarse stage if it is missing. `label` is the one that `rstn` serves.
    `init` is a model to start from; by default the plan's, if it has one.
    The first fold's time counts from `started`, on `time.monotonic`'s clock, or else from now.
    Under torchrun the processes share each batch, and only the first returns outcomes.
    """
    started = monotonic() if started is None else started
    folds = parse_folds(fold)
    if time is not None and steps is not None:
        raise AutosegError("Give --time or --steps, not both.")
    if steps is not None and steps < 1:
        raise AutosegError(f"--steps must be 1 or more, not {steps}.")
    if not 0 <= seed < 2**63:
        raise AutosegError(f"--seed must be a whole number from 0 to 2^63 - 1, not {seed}.")
    seconds = None if time is None else parse_duration(time)
    kind = available_kind(device)
    outcomes: dict[str, Outcome] = {}
    with join(kind) as dist, memory_guard(SMALLER), contextlib.ExitStack() as stack:
        if not dist.is_main:
            follow(dist)
            return outcomes
        space = find_workspace(workspace)
        with space.lock("plan", wait=True):
            project = open_project(space)
            for name in folds:
                project.split(name)
            _choose(project.plan, config, label)
            machine = _machine(kind, project.plan, dist)
            if pretrained := None if init is None else open_pretrained(to_path(init), space):
                store_pretrained(space, pretrained)
            start = describe_pretrained(pretrained) if pretrained else None
            project = follow_request(project, machine, seconds, start, lambda plan: _choose(plan, config, label))
            if project.plan.init and not pretrained:
                say("This plan fine-tunes the model that --init gave it. `autoseg plan` makes one that starts afresh.")
                pretrained = stored_pretrained(space, project.plan.init)
            chosen = _choose(project.plan, config, label)[0]
            if kind == "cuda" and not all(space.run(chosen, name).model_file.exists() for name in folds):
                project = follow_memory(project, config, machine, dist.world_size)
            chosen, configuration = _choose(project.plan, config, label)
            if pretrained and pretrained.model.configuration.network != configuration.network:
                raise AutosegError(
                    f"The model of --init has another network than {chosen} in this plan. "
                    f"Run `autoseg plan DATASET --init MODEL{space.option}`: trained folds are kept."
                )
            _check_batches(project.plan, chosen, dist)
            # From here the plan is in use, and a fold that starts on another machine must not replace it.
            stack.enter_context(space.run(chosen, folds[0]).claimed())
        stated = Length(seconds=seconds, steps=steps) if seconds or steps else None
        length = stated or project.plan.length.share(configuration.time_share)
        for name in folds:
            outcomes[name] = FoldTraining(project, name, machine, seed, dist, pretrained).train(
                chosen, configuration, length, started
            )
            started = monotonic()
    if suggest:
        say(f"Next: autoseg predict -i SCANS -o MASKS{space.option}" + (f" --config {config}" if config else ""))
    return outcomes


def _machine(kind: DeviceKind, plan: Plan, dist: DistributedContext) -> Device:
    """A team on a CPU shares out its cores, which does not make it another device."""
    planned = plan.budget.device
    if dist.world_size > 1 and kind == planned.kind == "cpu" and planned.name.startswith(f"{processor_name()},"):
        return planned
    return describe(kind)


def _check_batches(plan: Plan, name: str, dist: DistributedContext) -> None:
    for stage in plan.stages(name):
        if (batch := plan.configurations[stage].batch_size) < dist.world_size:
            raise AutosegError(
                f"{stage} has a batch of {batch}, which {dist.world_size} processes cannot share. "
                f"Start {batch} or fewer, train several folds side by side, or raise batch_size in plan.json."
            )


def _choose(plan: Plan, name: str | None, label: str | None) -> tuple[str, Configuration]:
    name = name or plan.default
    if name not in plan.configurations:
        raise unknown("configuration", name, plan.configurations)
    configuration = plan.configurations[name]
    if label is None:
        return name, configuration
    if not configuration.saliency:
        raise AutosegError(f"{name} learns every label. --label is for --config rstn, which serves one.")
    return name, configuration.serving(plan.labels.find(str(label)))
