"""Which trained folds predict."""

from collections.abc import Sequence

from autoseg.core.errors import AutosegError, unknown
from autoseg.core.files import digest, file_digest, read_json
from autoseg.core.progress import warn
from autoseg.evaluation.overlap import Evaluation
from autoseg.plans.plan import Plan
from autoseg.plans.selection import Selection
from autoseg.storage.workspace import Run, Workspace


def is_of_plan(plan: Plan, run: Run) -> bool:
    model, planned = run.model(), plan.configurations.get(run.configuration)
    if planned and planned.served_label and (label := model.configuration.served_label):
        planned = planned.serving(label)
    trained = digest(model.labels, model.preparation, model.configuration)
    return trained == digest(plan.labels, plan.preparation, planned)


def best_family(workspace: Workspace, runs: Sequence[Run]) -> list[Run]:
    """Returns the folds of one plan and budget: the current plan's if there are any, and then the most trained."""
    plan = workspace.plan()
    families: dict[tuple[str, bool], list[Run]] = {}
    for run in runs:
        families.setdefault((run.model().family, run.fold == "all"), []).append(run)

    def rank(family: list[Run]) -> tuple[bool, bool, int, float]:
        steps, newest = sum(run.outcome().steps for run in family), max(r.outcome_file.stat().st_mtime for r in family)
        return is_of_plan(plan, family[0]), family[0].fold != "all", steps, newest

    return max(families.values(), key=rank)


def choose_runs(workspace: Workspace, configuration: str | None, folds: Sequence[str] | None) -> list[Run]:
    """Returns the folds asked for; else the finished numbered folds of one plan and budget; else fold `all`."""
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
    fresh = [runs[fold] for fold in folds or runs if fold not in stale]
    chosen = fresh if folds else best_family(workspace, fresh)
    if stale:
        warn(f"Left out as stale, since their coarse stage has changed: fold {', '.join(stale)} of {name}.")
    if others := [run.fold for run in fresh if run not in chosen and run.fold != "all"]:
        warn(f"Left out, as their plan or budget differs: fold {', '.join(others)}.")
    return chosen


def _choose_configuration(workspace: Workspace, finished: Sequence[Run], name: str | None) -> str:
    plan, trained = workspace.plan(), {run.configuration for run in finished}
    if name is not None:
        if name not in (*plan.configurations, *trained):
            raise unknown("configuration", name, sorted({*plan.configurations, *trained}))
        return name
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


def current_selection(workspace: Workspace) -> Selection | None:
    """Returns the choice of `select`, unless one of its models has been trained again, gone stale or been outdated."""
    if not workspace.selection_file.exists():
        return None
    selection = read_json(workspace.selection_file, Selection)
    for name, member in selection.members.items():
        for fold, weights in member.weights.items():
            run = workspace.run(name, fold)
            if not run.finished or run.stale or file_digest(run.weights_file) != weights:
                warn(
                    f"The choice of {selection.name} is not used, since fold {fold} of {name} has changed or is stale. "
                    f"Run `autoseg select{workspace.option}` again."
                )
                return None
    current = current_runs(workspace)
    chosen = any(run.fold in kept.weights for run in current if (kept := selection.members.get(run.configuration)))
    if not chosen and any(run.fold == "all" or file_digest(run.weights_file) not in selection.seen for run in current):
        warn(f"The choice of {selection.name} is not used, since it is of an earlier plan than the newest model.")
        return None
    return selection


def current_runs(workspace: Workspace) -> list[Run]:
    """Returns the finished folds of the plan as it stands."""
    plan = workspace.plan()
    return [run for run in workspace.runs() if run.finished and is_of_plan(plan, run)]


def has_seen_all(workspace: Workspace, selection: Selection) -> bool:
    return all(file_digest(run.weights_file) in selection.seen for run in workspace.runs() if run.finished)


def selected_runs(workspace: Workspace, selection: Selection, folds: Sequence[str] | None) -> list[list[Run]]:
    """Returns, for each member, the folds asked for, or else all numbered folds of the family that was chosen."""
    if not has_seen_all(workspace, selection):
        warn(f"Some models are newer than the choice of {selection.name}. `autoseg select` would weigh them too.")
    if folds:
        return [choose_runs(workspace, name, folds) for name in selection.members]
    usable = [run for run in workspace.runs() if run.finished and run.fold != "all" and not run.stale]
    return [
        [run for run in usable if run.configuration == name and run.model().family == member.family]
        for name, member in selection.members.items()
    ]


def validation_of(runs: Sequence[Run]) -> Evaluation:
    """Returns the pooled scores of some validated folds of one family."""
    stored = [read_json(run.scores_file, dict) for run in runs]
    cases = {name: case for scores in stored for name, case in scores["cases"].items()}
    labels, regions = ({name: case.get(part, {}) for name, case in cases.items()} for part in ("labels", "regions"))
    return Evaluation(labels, regions, stored[0]["names"])
