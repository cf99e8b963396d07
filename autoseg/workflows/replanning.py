"""An automatic plan follows the device, its real memory and the time, until it is edited or a fold has begun."""

from dataclasses import dataclass, replace
from typing import Literal

from autoseg.core.errors import AutosegError, unknown
from autoseg.core.files import read_json, write_json
from autoseg.core.progress import say, warn
from autoseg.core.record import Record
from autoseg.core.units import GB, format_bytes
from autoseg.datasets.splits import validated_share
from autoseg.planners.planner import MOST_GB, Request, make_plan
from autoseg.plans.budget import Budget, Device, DeviceKind
from autoseg.plans.configuration import Configuration
from autoseg.plans.plan import Init, Length, Plan
from autoseg.reports.tables import print_plan
from autoseg.runtime.devices import Runtime
from autoseg.runtime.machine import describe, processor_name
from autoseg.storage.validity import NO_RECORD
from autoseg.trainers import trial
from autoseg.trainers.distributed import DistributedContext
from autoseg.workflows.arguments import PathLike, to_path
from autoseg.workflows.pretrained import (
    Start,
    describe_pretrained,
    open_pretrained,
    store_pretrained,
    stored_pretrained,
)
from autoseg.workflows.project import Project

SMALLER = "Plan again with a smaller --gpu-memory, or lower patch_size or batch_size in plan.json."
_SHRINK, _TRIALS = 0.75, 3


class Begun(Record):
    """run.json: the arguments of `run` that the plan was made for, so that the same command goes on with it."""

    format_version: Literal[1] = 1
    arguments: str
    checksum: str  # the plan's


@dataclass(frozen=True)
class TrainingRequest:
    """What the user asked of `train`."""

    folds: list[str]
    config: str | None
    label: str | None
    length: Length | None
    init: PathLike | None
    continues: bool = False

    def choose(self, plan: Plan) -> tuple[str, Configuration]:
        name = self.config or plan.default
        if name not in plan.configurations:
            raise unknown("configuration", name, plan.configurations)
        configuration = plan.configurations[name]
        if self.label is None:
            return name, configuration
        if not configuration.served_label:
            raise AutosegError(f"{name} learns every label. --label is for --config rstn, which serves one.")
        return name, configuration.serving(plan.labels.find(str(self.label)))


def settle_plan(
    project: Project, request: TrainingRequest, kind: DeviceKind, dist: DistributedContext
) -> tuple[Project, Device, Start | None]:
    """Returns the project with the plan to train, the device, and the weights to start from."""
    space = project.space
    for fold in request.folds:
        project.split(fold)
    request.choose(project.plan)
    machine = _machine(kind, project.plan, dist)
    if request.continues:
        return project, machine, None
    if pretrained := None if request.init is None else open_pretrained(to_path(request.init), space):
        store_pretrained(space, pretrained)
    project = _follow_request(project, request, machine, describe_pretrained(pretrained) if pretrained else None)
    if project.plan.init and not pretrained:
        say("This plan fine-tunes the model that --init gave it. `autoseg plan` makes one that starts afresh.")
        pretrained = stored_pretrained(space, project.plan.init.weights)
        if not pretrained.history.complete:
            warn(f"That model has no record of the cases that it was trained on. {NO_RECORD}")
    name = request.choose(project.plan)[0]
    if kind == "cuda" and not all(space.run(name, fold).model_file.exists() for fold in request.folds):
        project = _follow_memory(project, request.config, machine, dist.world_size)
    name, configuration = request.choose(project.plan)
    if pretrained and pretrained.model.configuration.network != configuration.network:
        raise AutosegError(
            f"The model of --init has another network than {name} in this plan. "
            f"Run `autoseg plan DATASET --init MODEL{space.option}`: trained folds are kept."
        )
    for stage in project.plan.stages(name):
        if (batch := project.plan.configurations[stage].batch_size) < dist.world_size:
            raise AutosegError(
                f"{stage} has a batch of {batch}, which {dist.world_size} processes cannot share. "
                f"Start {batch} or fewer, train several folds side by side, or raise batch_size in plan.json."
            )
    return project, machine, pretrained


def _machine(kind: DeviceKind, plan: Plan, dist: DistributedContext) -> Device:
    """Describes the device. Processes that share out a CPU's cores are still on the planned one."""
    planned = plan.budget.device
    if dist.world_size > 1 and kind == planned.kind == "cpu" and planned.name.startswith(f"{processor_name()},"):
        return planned
    return describe(kind)


def _follow_request(project: Project, request: TrainingRequest, machine: Device, init: Init | None) -> Project:
    """Plans again for another device, time or starting model, if the plan may still change."""
    plan, seconds = project.plan, request.length.seconds if request.length else None
    moved = not machine.is_same_as(plan.budget.device)
    retimed = seconds is not None and seconds != plan.length.seconds
    if plan.preset != "auto" or plan.edited or not (moved or retimed or init not in (None, plan.init)):
        return project
    other = "another device" if moved else "another time" if retimed else "another start than --init"
    if project.space.has_begun:
        warn(f"The plan was made for {other}, and is kept because training has begun. `autoseg plan` makes a new one.")
        return project
    budget = plan.budget.replace(seconds=seconds or plan.budget.seconds)
    if moved:
        budget = budget.replace(device=machine, memory_gb=budget.memory_gb and min(budget.memory_gb, machine.memory_gb))
    project = _plan_again(replace(project, plan=plan.replace(init=init or plan.init)), budget)
    request.choose(project.plan)  # a plan that lacks the configuration is not written
    return _adopt(project, f"the plan was made for {other}")


def _follow_memory(project: Project, name: str | None, machine: Device, processes: int) -> Project:
    """Tries a step of each stage on the GPU, so that a long run does not fail after hours of preprocessing."""
    for attempt in range(_TRIALS):
        plan = project.plan
        stages = plan.stages(name or plan.default)
        if not (large := next((stage for stage in stages if not _fits(project, stage, machine, processes)), None)):
            return _adopt(project, "a real step did not fit the GPU") if attempt else project
        if plan.preset != "auto" or plan.edited or project.space.has_begun:
            break
        memory_gb = round(_SHRINK * min(plan.budget.memory_gb or machine.memory_gb, machine.memory_gb, MOST_GB), 1)
        project = _plan_again(project, plan.budget.replace(memory_gb=memory_gb))
    raise AutosegError(f"A step of {large} does not fit in what is free of {machine.name}'s memory. {SMALLER}")


def _fits(project: Project, name: str, machine: Device, processes: int) -> bool:
    plan = project.plan
    configuration, device = plan.configurations[name], machine.or_as_planned(plan.budget.device)
    model = project.spec(configuration, Length(steps=1))
    peak = trial.peak_bytes(model, Runtime.of(device), -(-configuration.batch_size // processes))
    if peak is not None and (forecast := plan.forecasts.get(name)):
        say(
            f"A step of {name} takes {format_bytes(peak)} of the GPU's {format_bytes(machine.memory_gb * GB)}. "
            f"The plan expected {format_bytes(forecast.memory_bytes)}."
        )
    return peak is not None


def _plan_again(project: Project, budget: Budget) -> Project:
    request = Request(
        name=project.plan.name,
        dataset=project.plan.dataset,
        preset=project.plan.preset,
        network=project.plan.requested_network,
        budget=budget,
        validated=validated_share(project.splits),
        folds_reason=project.plan.reasons["folds"],
        init=project.plan.init,
        options=project.plan.options,
    )
    return replace(project, plan=make_plan(project.fingerprint, request))


def _adopt(project: Project, why: str) -> Project:
    say(f"Planning again, as {why}.")
    space, checksum = project.space, project.space.plan().checksum
    write_json(space.plan_file, project.plan)
    # At once, or a `run` that is stopped would plan anew and set its checkpoint aside.
    if space.run_file.exists() and (begun := read_json(space.run_file, Begun)).checksum == checksum:
        write_json(space.run_file, begun.replace(checksum=project.plan.checksum))
    print_plan(project.plan)
    return project
