"""Which trained folds predict."""

from collections.abc import Sequence

from autoseg.errors import AutosegError, unknown
from autoseg.reports.progress import say
from autoseg.storage.files import digest
from autoseg.storage.workspace import Run, Workspace


def choose_runs(workspace: Workspace, configuration: str | None, folds: Sequence[str] | None) -> list[Run]:
    """The folds asked for; else the finished numbered folds of one plan and budget; else fold `all`."""
    plan = workspace.plan()
    finished = [run for run in workspace.runs() if run.finished]
    trained = sorted({run.folder.parent.name for run in finished})
    if configuration is not None and configuration not in (*plan.configurations, *trained):
        raise unknown("configuration", configuration, sorted({*plan.configurations, *trained}))
    if configuration is None and plan.default not in trained and len(trained) > 1:
        raise AutosegError(f"{workspace.root} has models of {' and '.join(trained)}. Choose one with --config.")
    name = configuration or (trained[0] if len(trained) == 1 else plan.default)
    runs = {run.fold: run for run in finished if run.folder.parent.name == name}
    if missing := [fold for fold in folds or () if fold not in runs] or ([] if runs else ["0"]):
        raise AutosegError(
            f"{workspace.root} has no finished fold {missing[0]} of {name}. "
            f"Run `autoseg train{workspace.option} --config {name} --fold {missing[0]}` to its end."
        )
    families: dict[tuple[str, bool], list[Run]] = {}
    for fold in folds or runs:
        families.setdefault((runs[fold].model().family, fold == "all" and not folds), []).append(runs[fold])
    if folds and len(families) > 1:
        raise AutosegError(f"Folds {', '.join(folds)} differ in plan or budget. Name folds trained alike.")

    def rank(family: list[Run]) -> tuple[bool, bool, int, float]:
        model = family[0].model()
        planned = digest(plan.labels, plan.preparation, plan.configurations.get(name))
        current = digest(model.labels, model.preparation, model.configuration) == planned
        return (current, family[0].fold != "all", len(family), max(r.outcome_file.stat().st_mtime for r in family))

    chosen = max(families.values(), key=rank)
    used = [run.fold for run in chosen]
    say(f"Predicting with {name}, fold{'s' * (len(used) > 1)} {', '.join(used)}.")
    if not folds and (others := [fold for fold in runs if fold not in used and fold != "all"]):
        say(f"Left out, as their plan or budget differs: fold {', '.join(others)}.")
    return chosen
