"""`autoseg train`."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from autoseg.api.arguments import Folds, PathLike, parse_folds
from autoseg.api.plan import validated_share
from autoseg.datasets.layouts import Case, open_dataset
from autoseg.datasets.splits import Split, read_splits
from autoseg.errors import AutosegError, unknown
from autoseg.networks.devices import Runtime, memory_guard
from autoseg.networks.machine import available_kind, describe
from autoseg.planners.forecast import Forecaster, least_seconds, too_short
from autoseg.planners.planner import Request, make_plan
from autoseg.plans.budget import Device
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.model import Model, Outcome
from autoseg.plans.plan import Forecast, Length, Plan
from autoseg.reports.progress import say
from autoseg.reports.tables import print_plan, print_scores
from autoseg.storage.files import digest, write_json
from autoseg.storage.workspace import Run, Workspace, find_workspace
from autoseg.trainers.cache import CachedCase, Contents, cache_folder
from autoseg.trainers.fold import Job, train_fold
from autoseg.units import GB, format_bytes, format_duration, parse_duration

_SMALLER = "Plan again with a smaller --gpu-memory, or lower patch_size or batch_size in plan.json."


def train(
    fold: Folds,
    *,
    workspace: PathLike | None = None,
    config: str | None = None,
    device: str = "auto",
    time: str | float | None = None,
    steps: int | None = None,
    seed: int = 0,
    started: float | None = None,
) -> dict[str, Outcome]:
    """Trains and validates each fold in turn, or resumes it, and returns the outcomes by fold.

    `fold` is a number, several, or "all" for every case with no validation. `time` or `steps` replace the
    plan's length. The first fold's time counts from `started`, on `time.monotonic`'s clock, or else from now.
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
        plan, fingerprint = space.plan(), space.fingerprint()
        cases = _cases(space, plan, fingerprint)
        splits = read_splits(space.splits_file, fingerprint.patients)
        chosen = {name: _split(name, splits, cases) for name in folds}
        _check_configuration(plan, config)
        machine = describe(available_kind(device))
        plan = _plan_again_if_due(space, plan, fingerprint, machine, seconds, splits)
        configuration = _check_configuration(plan, config)
        # From here the plan is in use, and a fold that starts on another machine must not replace it.
        space.run(configuration, folds[0]).folder.mkdir(parents=True, exist_ok=True)
    length = Length(seconds=seconds, steps=steps) if seconds or steps else None
    session = _Session(space, plan, configuration, fingerprint, cases, machine, length, seed)
    outcomes = {}
    for name, split in chosen.items():
        with space.lock(f"{session.configuration}-fold_{name}"), memory_guard(_SMALLER):
            outcomes[name] = session.train(name, split, started)
        started = monotonic()
    say(f"Next: autoseg predict -i SCANS -o MASKS{space.option}" + (f" --config {config}" if config else ""))
    return outcomes


def _cases(space: Workspace, plan: Plan, fingerprint: Fingerprint) -> dict[str, Case]:
    if plan.dataset is None:
        raise AutosegError(f"{space.plan_file} was made from a fingerprint alone. Run `autoseg plan DATASET`.")
    again = f"Run `autoseg plan DATASET{space.option}` again: trained folds are kept."
    if not Path(plan.dataset).is_dir():
        raise AutosegError(f"The dataset is no longer at {plan.dataset}. {again}")
    found = {case.name: case for case in open_dataset(Path(plan.dataset)).cases}
    if gone := [case.name for case in fingerprint.cases if case.name not in found]:
        raise AutosegError(f"The case {gone[0]} is no longer in {plan.dataset}. {again}")
    if added := len(found) - len(fingerprint.cases):
        say(f"{plan.dataset} has {added} cases that are newer than the plan, and are not used. {again}")
    return {case.name: found[case.name] for case in fingerprint.cases}


def _split(fold: str, splits: list[Split], cases: dict[str, Case]) -> Split:
    if fold == "all":
        return Split(train=tuple(cases), val=())
    if not splits:
        raise AutosegError(f"There are too few cases or patients for folds ({len(cases)} cases). Use --fold all.")
    if int(fold) >= len(splits):
        raise AutosegError(f"There is no fold {fold}: the folds are 0 to {len(splits) - 1}, and `all`.")
    return splits[int(fold)]


def _check_configuration(plan: Plan, name: str | None) -> str:
    name = name or plan.default
    if name not in plan.configurations:
        raise unknown("configuration", name, plan.configurations)
    if plan.configurations[name].previous_stage:
        alone = [other for other, entry in plan.configurations.items() if not entry.previous_stage]
        raise AutosegError(
            f"{name} is a cascade, which this version plans but does not train. Train {' or '.join(alone)}."
        )
    return name


def _plan_again_if_due(
    space: Workspace, plan: Plan, fingerprint: Fingerprint, machine: Device, seconds: float | None, splits: list[Split]
) -> Plan:
    """An automatic plan follows the device and the time, until it is edited or a fold has begun."""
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
        validated=validated_share(splits),
        folds_reason=plan.reasons["folds"],
    )
    new = make_plan(fingerprint, request)
    say(f"Planning again, as the plan was made for {other}.")
    write_json(space.plan_file, new)
    print_plan(new)
    return new


@dataclass(frozen=True)
class _Session:
    """What the folds of one command share. `length` is what the command states, if anything."""

    space: Workspace
    plan: Plan
    configuration: str
    fingerprint: Fingerprint
    cases: dict[str, Case]
    machine: Device
    length: Length | None
    seed: int

    def train(self, fold: str, split: Split, started: float) -> Outcome:
        run = self.space.run(self.configuration, fold)
        contents = Contents(self.space.cache)
        keys = {name: contents.of(self.cases[name]) for name in (*split.train, *split.val)}
        contents.save()
        model = Model(
            labels=self.plan.labels,
            preparation=self.plan.preparation,
            configuration=self.plan.configurations[self.configuration],
            length=self.length or self.plan.length,
            seed=self.seed,
            data=digest([keys[name] for name in split.train], {name: keys[name] for name in split.val}),
        )
        changes = _changes(run, model)
        if run.finished and not changes:
            say(f"Fold {fold} of {self.configuration} is already trained with these settings.")
            return run.outcome()

        folder = cache_folder(self.space.cache, model)
        training = {self.cases[name]: CachedCase(folder / f"{keys[name]}.safetensors") for name in split.train}
        uncached = sum(not entry.is_whole for entry in training.values()) / len(training)
        device = self.plan.budget.device if self.machine.is_same_as(self.plan.budget.device) else self.machine
        forecaster = Forecaster(self.fingerprint, model.preparation.axis_order, device, validated_share([split]))
        forecast = forecaster.forecast(model.configuration, model.length)
        resumes = run.checkpoint_file.exists() and not changes
        if not resumes and (budget := model.length.seconds) and budget < (least := least_seconds(forecast, uncached)):
            raise too_short(budget, least)
        self._check_room(forecast, uncached)
        if changes:
            self.space.set_aside(run.folder, f"differs in {' and '.join(changes)}")

        say(
            f"Fold {fold} of {self.configuration}: {model.length} on {device.kind}, with {len(split.train)} cases "
            f"to train on and {len(split.val)} to validate."
        )
        facts = {case.name: case for case in self.fingerprint.cases}
        validation = {self.cases[n]: forecaster.shape_of(facts[n], model.configuration) for n in split.val}
        runtime = Runtime(device.kind, device.precision, device.channels_last)
        outcome, evaluation = train_fold(Job(run, model, runtime, training, validation, started))
        if evaluation:
            print_scores(evaluation, cases=False)
        say(f"Fold {fold} took {outcome.steps:,} steps and {format_duration(outcome.seconds)}. It is in {run.folder}.")
        return outcome

    def _check_room(self, forecast: Forecast, uncached: float) -> None:
        needed, free = uncached * forecast.cache_bytes, shutil.disk_usage(self.space.root).free
        if needed > free:
            raise AutosegError(
                f"The cache in {self.space.root} needs {format_bytes(needed)} more, but the disk has "
                f"{format_bytes(free)} free. Free some, or plan into another place with -w."
            )
        # A GPU reports that it is full. On a CPU the system would end the process without a word.
        if self.machine.kind == "cpu" and forecast.memory_bytes > self.machine.memory_gb * GB:
            raise AutosegError(
                f"{self.configuration} needs about {format_bytes(forecast.memory_bytes)} of memory, but this machine "
                f"has {self.machine.memory_gb:g} GB. Plan with --preset auto, or lower its batch_size in plan.json."
            )


def _changes(run: Run, model: Model) -> list[str]:
    """The settings in which the run on disk, if there is one, differs from `model`."""
    if not run.model_file.exists():
        return ["having no model.json"] if run.finished or run.checkpoint_file.exists() else []
    return [name for name, value in run.model() if digest(value) != digest(getattr(model, name))]
