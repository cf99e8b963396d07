"""Which trained folds predict."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from autoseg.core.errors import AutosegError, unknown
from autoseg.core.files import digest, file_digest, read_json
from autoseg.core.progress import warn, without_notes
from autoseg.core.units import plural
from autoseg.plans.plan import Plan
from autoseg.plans.selection import ComponentFilter, Selection, sparing_lesions
from autoseg.storage.validity import Validity
from autoseg.storage.workspace import Run, Workspace


@dataclass(frozen=True)
class Chosen:
    """A model as `predict` runs it."""

    members: list[list[Run]]  # the folds of each configuration
    postprocessing: Sequence[ComponentFilter] = ()
    fast: bool = False

    @property
    def is_as_trained(self) -> bool:
        """Whether its folds' own validation masks are its masks."""
        return len(self.members) == 1 and not self.postprocessing and not self.fast

    def __str__(self) -> str:
        return ", and ".join(
            f"{runs[0].configuration}, {plural('fold', len(runs))} {', '.join(run.fold for run in runs)}"
            for runs in self.members
        )


def choose_model(
    validity: Validity,
    selection: Selection | None,
    configuration: str | None = None,
    folds: Sequence[str] | None = None,
) -> Chosen:
    """Returns the selected model if there is a selection, and else a configuration as it was trained."""
    if not selection:
        return Chosen([choose_runs(validity, configuration, folds)])
    if not has_seen_all(validity.space, selection):
        warn(f"Some models are newer than the choice of {selection.name}. `autoseg select` would weigh them too.")
    members = []
    for name, member in selection.members.items():
        numbered = [run for run in validity.space.runs() if run.configuration == name and run.fold != "all"]
        family = [run for run in numbered if run.finished and run.model().family == member.family]
        members.append(choose_runs(validity, name, folds) if folds else _prefer_valid(validity, family))
    return Chosen(members, selection.postprocessing, selection.fast)


def _prefer_valid(validity: Validity, runs: Sequence[Run], *, named: bool = False) -> list[Run]:
    """Leaves out the folds that no longer hold, unless the user has named them or they are all that there is.

    A fold of other channels than the dataset's is used only if it is named.
    """
    fitting = [run for run in runs if named or not validity.other_channels(run)]
    if runs and not fitting:
        run = runs[0]
        raise AutosegError(
            f"Fold {run.fold} of {run.configuration} is not used: {validity.other_channels(run)}. Train it again, "
            f"or, for scans with its own channels in that order, name it with --folds {run.fold}."
        )
    kept = ([] if named else validity.valid(runs)) or [run for run in fitting if not run.stale]
    for run in runs:
        if objection := validity.objection(run):
            fate = "is used without its scores" if run in kept else "is left out"
            warn(f"Fold {run.fold} of {run.configuration} {fate}: {objection}.")
    return kept


def is_of_plan(plan: Plan, run: Run) -> bool:
    model, planned = run.model(), plan.configurations.get(run.configuration)
    if planned and planned.served_label and (label := model.configuration.served_label):
        planned = planned.serving(label)
    trained = digest(model.labels, model.preparation, model.configuration)
    return trained == digest(plan.labels, plan.preparation, planned)


def best_family(workspace: Workspace, runs: Sequence[Run]) -> list[Run]:
    """Returns the folds of one plan and budget: the current plan's if there are any, and then the most trained.

    Folds that have gone on come before those that they have left behind, however many those are.
    """
    plan = workspace.plan()
    families: dict[tuple[str, bool], list[Run]] = {}
    for run in runs:
        families.setdefault((run.model().family, run.fold == "all"), []).append(run)

    behind = {(earlier.family, run.fold == "all") for run in runs for earlier in run.earlier_rounds()}

    def rank(key: tuple[str, bool]) -> tuple[bool, bool, bool, int, float]:
        family = families[key]
        steps, newest = sum(run.total_steps() for run in family), max(r.outcome_file.stat().st_mtime for r in family)
        return is_of_plan(plan, family[0]), family[0].fold != "all", key not in behind, steps, newest

    return families[max(families, key=rank)]


def warn_of_other_families(workspace: Workspace, chosen: Sequence[Run], runs: Sequence[Run]) -> None:
    """Names the numbered folds among `runs` that are not chosen, and the command that makes them join."""
    if not (others := [run for run in runs if run not in chosen and run.fold != "all"]):
        return
    like, folds = chosen[0], [run.fold for run in others]
    if start := like.model().continues:
        takes_one_command = all(run.model().family == start for run in others)
    else:
        takes_one_command = is_of_plan(workspace.plan(), like)
    command = workspace.train_command(like.configuration, ",".join(folds), like)
    remedy = f"run `{command}`" if takes_one_command else "train them all with the same commands"
    warn(
        f"Left out of {like.configuration}, as their plan or budget differs: fold {', '.join(folds)}. "
        f"For one ensemble with fold {like.fold}, {remedy}. `predict --folds` names others instead."
    )


def choose_runs(validity: Validity, configuration: str | None, folds: Sequence[str] | None) -> list[Run]:
    """Returns the folds asked for; else the valid numbered folds of one plan and budget; else fold `all`."""
    workspace = validity.space
    finished = [run for run in workspace.runs() if run.finished]
    name = _choose_configuration(workspace, finished, configuration)
    runs = {run.fold: run for run in finished if run.configuration == name}
    if missing := [fold for fold in folds or () if fold not in runs] or ([] if runs else ["0"]):
        command = workspace.train_command(name, missing[0])
        raise AutosegError(f"{workspace.root} has no finished fold {missing[0]} of {name}. Run `{command}` to its end.")
    stale = [fold for fold in folds or runs if runs[fold].stale]
    if stale and (folds or len(stale) == len(runs)):
        raise AutosegError(
            f"Fold {stale[0]} of {name} is stale: its coarse stage is no longer the one that it was trained on. "
            f"Run `{workspace.train_command(name, stale[0])}`."
        )
    if folds and len({runs[fold].model().family for fold in folds}) > 1:
        raise AutosegError(f"Folds {', '.join(folds)} differ in plan or budget. Name folds trained alike.")
    fresh = _prefer_valid(validity, [runs[fold] for fold in folds or runs], named=bool(folds))
    chosen = fresh if folds else best_family(workspace, fresh)
    warn_of_other_families(workspace, chosen, fresh)
    return chosen


def _choose_configuration(workspace: Workspace, finished: Sequence[Run], name: str | None) -> str:
    plan, trained = workspace.plan(), {run.configuration for run in finished}
    if name is not None:
        if name not in (*plan.configurations, *trained):
            raise unknown("configuration", name, sorted({*plan.configurations, *trained}))
        return name
    if continued := _continued_choice(workspace, finished):
        return continued
    # A coarse stage that was trained for a cascade is no model of the user's own.
    final = {run.configuration for run in finished if run.outcome().trained_for is None}
    final -= {previous.configuration for run in finished if (previous := run.previous())}
    if plan.default not in trained and len(final) > 1:
        raise AutosegError(
            f"{workspace.root} has models of {' and '.join(sorted(final))}. "
            f"Choose one with --config, or run `autoseg select{workspace.option}`."
        )
    unfinished = [run.configuration for run in workspace.runs() if run.previous()]
    return plan.default if plan.default in trained else next(iter([*final, *unfinished, plan.default]))


def _continued_choice(workspace: Workspace, finished: Sequence[Run]) -> str | None:
    """Returns a configuration that `select` chose and that has gone on since, other than for a cascade."""
    if not workspace.selection_file.exists():
        return None
    members, plan = read_json(workspace.selection_file, Selection).members, workspace.plan()
    for run in finished:
        member, families = members.get(run.configuration), [earlier.family for earlier in run.earlier_rounds()]
        if member and member.family in families and is_of_plan(plan, run) and not run.outcome().trained_for:
            return run.configuration
    return None


def current_selection(validity: Validity) -> Selection | None:
    """Returns the choice of `select`, unless one of its models has been trained again or gives way to a valid one."""
    workspace = validity.space
    if not workspace.selection_file.exists():
        return None
    selection = read_json(workspace.selection_file, Selection)
    runs = [workspace.run(name, fold) for name, member in selection.members.items() for fold in member.weights]
    for run in runs:
        weights = selection.members[run.configuration].weights[run.fold]
        same = run.finished and file_digest(run.weights_file) == weights
        if objection := validity.objection(run) if same else "it has been trained again or removed":
            if not same or run.stale or validity.valid(workspace.runs()):
                warn(
                    f"The choice of {selection.name} is not used. Fold {run.fold} of {run.configuration} no longer "
                    f"holds: {objection}. Run `autoseg select{workspace.option}` again."
                )
                return None
            selection = selection.replace(dice=None, candidates={})
    if (rules := sparing_lesions(selection.postprocessing, runs[0].model().learnt)) != selection.postprocessing:
        selection = selection.replace(postprocessing=rules, dice=None)
    current = current_runs(workspace)
    chosen = any(run.fold in kept.weights for run in current if (kept := selection.members.get(run.configuration)))
    if not chosen and any(run.fold == "all" or file_digest(run.weights_file) not in selection.seen for run in current):
        warn(f"The choice of {selection.name} is not used, since it is of an earlier plan than the newest model.")
        return None
    return selection


def continue_command(validity: Validity) -> str | None:
    """Returns the command by which the model that `predict` uses takes in the dataset's new cases, if there are any."""
    with suppress(AutosegError), without_notes():  # nothing is trained, or `select` has yet to choose
        for runs in choose_model(validity, current_selection(validity)).members:
            name, folds = runs[0].configuration, ",".join(run.fold for run in runs)
            if name in validity.plan.configurations and any(map(validity.has_new_cases, runs)):
                return validity.space.train_command(name, folds, runs[0], continues=True)
    return None


def current_runs(workspace: Workspace) -> list[Run]:
    """Returns the finished folds of the plan as it stands."""
    plan = workspace.plan()
    return [run for run in workspace.runs() if run.finished and is_of_plan(plan, run)]


def has_seen_all(workspace: Workspace, selection: Selection) -> bool:
    return all(file_digest(run.weights_file) in selection.seen for run in workspace.runs() if run.finished)
