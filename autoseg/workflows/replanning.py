"""An automatic plan follows the device, its real memory and the time, until it is edited or a fold has begun."""

from collections.abc import Callable
from dataclasses import replace

from autoseg.core.errors import AutosegError
from autoseg.core.files import write_json
from autoseg.core.progress import say
from autoseg.core.units import GB, format_bytes
from autoseg.datasets.splits import validated_share
from autoseg.planners.planner import MOST_GB, Request, make_plan
from autoseg.plans.budget import Budget, Device
from autoseg.plans.model import TrainingSpec
from autoseg.plans.plan import Init, Length, Plan
from autoseg.reports.tables import print_plan
from autoseg.runtime.devices import Runtime
from autoseg.trainers import trial
from autoseg.workflows.project import Project

SMALLER = "Plan again with a smaller --gpu-memory, or lower patch_size or batch_size in plan.json."
_SHRINK, _TRIALS = 0.75, 3


def follow_request(
    project: Project, machine: Device, seconds: float | None, init: Init | None, accept: Callable[[Plan], object]
) -> Project:
    """`init` is the model that `train` is to start from. `accept` may refuse the new plan before it is written."""
    plan = project.plan
    moved = not machine.is_same_as(plan.budget.device)
    retimed = seconds is not None and seconds != plan.length.seconds
    if plan.preset != "auto" or plan.edited or not (moved or retimed or init not in (None, plan.init)):
        return project
    other = "another device" if moved else "another time" if retimed else "another start than --init"
    if project.space.has_begun:
        say(f"The plan was made for {other}, and is kept because training has begun. `autoseg plan` makes a new one.")
        return project
    budget = plan.budget.replace(seconds=seconds or plan.budget.seconds)
    if moved:
        budget = budget.replace(device=machine, memory_gb=budget.memory_gb and min(budget.memory_gb, machine.memory_gb))
    project = _plan_again(replace(project, plan=plan.replace(init=init or plan.init)), budget)
    accept(project.plan)
    return _adopt(project, f"the plan was made for {other}")


def follow_memory(project: Project, name: str | None, machine: Device, processes: int) -> Project:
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
    model = TrainingSpec(
        labels=plan.labels,
        preparation=plan.preparation,
        configuration=configuration,
        length=Length(steps=1),
        seed=0,
        data="",
    )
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
    write_json(project.space.plan_file, project.plan)
    print_plan(project.plan)
    return project
