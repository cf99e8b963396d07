"""`autoseg run`."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from time import monotonic
from typing import Any

from autoseg.api.select import select
from autoseg.api.train import train
from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, file_digest, read_json, write_json
from autoseg.core.progress import say
from autoseg.core.units import format_duration, parse_duration
from autoseg.planners.forecast import TooShortError, too_short
from autoseg.planners.planner import make_plan
from autoseg.plans.plan import Plan
from autoseg.plans.selection import Selection
from autoseg.runtime.machine import available_kind
from autoseg.storage.runs import current_selection, has_seen_all
from autoseg.storage.validity import Validity
from autoseg.storage.workspace import Workspace
from autoseg.trainers.distributed import launched
from autoseg.workflows.arguments import Folds, PathLike, parse_folds, to_path
from autoseg.workflows.checking import to_patterns
from autoseg.workflows.planning import Survey, publish, survey, workspace_for
from autoseg.workflows.replanning import Begun

_SELECT_PER_VALIDATION = 1.8  # `select` reads the masks, runs both stages of a cascade again, and tries fewer tiles


def run(
    dataset: PathLike,
    *,
    workspace: PathLike | None = None,
    time: str | float | None = None,
    fold: Folds | None = None,
    device: str = "auto",
    gpu_memory: str | float | None = None,
    preset: str = "auto",
    network: str | None = None,
    groups: PathLike | None = None,
    modality: str | Sequence[str] | None = None,
    images: str | Sequence[str] | None = None,
    label: str | None = None,
    seed: int = 0,
    started: float | None = None,
) -> Selection | None:
    """Plans, trains the default configuration and selects, within `time` in all, and returns the choice.

    It trains fold 0, or those in `fold`, which share the time. Without a validated fold there is no choice.
    """
    started = monotonic() if started is None else started
    if not launched().is_main:
        train(0, device=device)  # it takes its steps as rank 0 says
        return None
    seconds = None if time is None else parse_duration(time)
    folds = None if fold is None else parse_folds(fold)
    source, kind = to_path(dataset), available_kind(device)
    space = workspace_for(source, workspace)
    patients = groups and file_digest(to_path(groups))
    planning: dict[str, Any] = {"device": kind, "gpu_memory": gpu_memory, "preset": preset, "network": network}
    options = len(folds or "0"), *planning.values(), patients, modality
    picked = (to_patterns(images, label),) if images or label else ()
    arguments = digest(str(source.resolve()), seconds, options, *picked)
    if _has_begun(space, arguments):
        say(f"Going on with the plan in {space.root}.")
    else:
        found = survey(
            source, workspace=workspace, groups=groups, modality=modality, images=images, label=label, **planning
        )
        plan = _plan_within(found, seconds, len(folds or "0"), monotonic() - started)
        publish(found, plan)
        write_json(space.run_file, Begun(arguments=arguments, checksum=plan.checksum))
        started = monotonic()
    folds = folds or ["0" if read_json(space.splits_file, list) else "all"]
    outcomes = train(folds, workspace=space.root, device=kind, seed=seed, started=started, suggest=False)
    selection = None
    if any(outcome.dice is not None for outcome in outcomes.values()):
        selection = current_selection(Validity(space))
        if not (selection and selection.dice is not None and has_seen_all(space, selection)):
            plan = space.plan()  # the time has room for no other configurations than the run's own
            return select(workspace=space.root, device=kind, among=plan.stages(plan.default))
    say(f"Next: autoseg predict -i SCANS -o MASKS{space.option}")
    return selection


def _has_begun(space: Workspace, arguments: str) -> bool:
    with contextlib.suppress(AutosegError):
        begun = read_json(space.run_file, Begun) == Begun(arguments=arguments, checksum=space.plan().checksum)
        return begun and not Validity(space).needs_plan
    return False


def _plan_within(found: Survey, seconds: float | None, folds: int, spent: float) -> Plan:
    """Returns a plan whose folds leave time for what came before them, and for `select`."""

    def plan_for(share: float | None) -> Plan:
        return make_plan(found.fingerprint, replace(found.request, budget=found.request.budget.replace(seconds=share)))

    def selecting(plan: Plan) -> float:
        return _SELECT_PER_VALIDATION * plan.forecasts[plan.default].validation_seconds

    if seconds is None:
        return plan_for(None)
    try:
        share = max((seconds - spent) / folds, 1)
        plan = plan_for(max(math.floor(share - selecting(plan_for(share))), 1))
    except TooShortError as error:
        least = folds * (error.least + selecting(plan_for(2 * error.least)) + 1) + 2 * spent + 2
        raise too_short(seconds, least) from None
    say(f"Of {format_duration(seconds)}, a fold gets {plan.length}. The rest is for planning and selecting.")
    return plan.replace(reasons=plan.reasons | {"length": "a fold's part of the time given to `run`"}).sealed()
