"""`autoseg train`."""

import contextlib
from dataclasses import replace
from time import monotonic

from autoseg.api.arguments import Folds, PathLike, parse_folds
from autoseg.api.plan import validated_share
from autoseg.api.project import Project, open_project
from autoseg.api.stages import FoldTraining
from autoseg.errors import AutosegError, unknown
from autoseg.networks.devices import memory_guard
from autoseg.networks.machine import available_kind, describe
from autoseg.planners.planner import Request, make_plan
from autoseg.plans.budget import Device
from autoseg.plans.configuration import Configuration
from autoseg.plans.model import Outcome
from autoseg.plans.plan import Length, Plan
from autoseg.reports.progress import say
from autoseg.reports.tables import print_plan
from autoseg.storage.files import write_json
from autoseg.storage.workspace import find_workspace
from autoseg.units import parse_duration

_SMALLER = "Plan again with a smaller --gpu-memory, or lower patch_size or batch_size in plan.json."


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
    started: float | None = None,
    suggest: bool = True,
) -> dict[str, Outcome]:
    """Trains and validates each fold in turn, or resumes it, and returns the outcomes by fold.

    `fold` is a number, several, or "all" for every case with no validation. `time` or `steps` replace the
    plan's length, and cover a cascade's coarse stage if it is missing. `label` is the one that `rstn` serves.
    The first fold's time counts from `started`, on `time.monotonic`'s clock, or else from now.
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
    space = find_workspace(workspace)
    with space.lock("plan", wait=True):
        project = open_project(space)
        for name in folds:
            project.split(name)
        _choose(project.plan, config, label)
        machine = describe(available_kind(device))
        project = replace(project, plan=_plan_again_if_due(project, machine, seconds))
        chosen, configuration = _choose(project.plan, config, label)
        # From here the plan is in use, and a fold that starts on another machine must not replace it.
        (claim := space.run(chosen, folds[0]).folder).mkdir(parents=True, exist_ok=True)
    stated = Length(seconds=seconds, steps=steps) if seconds or steps else None
    length = stated or project.plan.length.share(configuration.time_share)
    outcomes = {}
    try:
        for name in folds:
            with memory_guard(_SMALLER):
                training = FoldTraining(project, name, machine, seed)
                outcomes[name] = training.train(chosen, configuration, length, started)
            started = monotonic()
    finally:
        with contextlib.suppress(OSError):
            claim.rmdir()  # it is empty if the fold was refused
    if suggest:
        say(f"Next: autoseg predict -i SCANS -o MASKS{space.option}" + (f" --config {config}" if config else ""))
    return outcomes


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


def _plan_again_if_due(project: Project, machine: Device, seconds: float | None) -> Plan:
    """An automatic plan follows the device and the time, until it is edited or a fold has begun."""
    space, plan = project.space, project.plan
    moved = not machine.is_same_as(plan.budget.device)
    retimed = seconds is not None and seconds != plan.length.seconds
    if plan.preset != "auto" or plan.edited or not (moved or retimed):
        return plan
    other = "another device" if moved else "another time"
    if space.has_begun:
        say(f"The plan was made for {other}, and is kept because training has begun. `autoseg plan` makes a new one.")
        return plan
    budget = plan.budget.but(seconds=seconds or plan.budget.seconds)
    if moved:
        budget = budget.but(device=machine, memory_gb=budget.memory_gb and min(budget.memory_gb, machine.memory_gb))
    request = Request(
        name=plan.name,
        dataset=plan.dataset,
        preset=plan.preset,
        network=plan.requested_network,
        budget=budget,
        validated=validated_share(project.splits),
        folds_reason=plan.reasons["folds"],
    )
    new = make_plan(project.fingerprint, request)
    say(f"Planning again, as the plan was made for {other}.")
    write_json(space.plan_file, new)
    print_plan(new)
    return new
