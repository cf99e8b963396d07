"""A workspace at a glance."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from autoseg.core.units import counted
from autoseg.evaluation.overlap import Evaluation
from autoseg.evaluation.summary import summarise
from autoseg.plans.plan import Length, Plan
from autoseg.plans.selection import Selection
from autoseg.reports.tables import HEADINGS, describe_selection, new_table, show


@dataclass(frozen=True)
class FoldStatus:
    configuration: str
    fold: str
    state: Literal["finished", "stale", "outdated", "stopped", "training"]
    length: Length
    done: float
    dice: float | None
    dice_by_label: dict[str, float | None]  # by region, if there are any
    objection: str | None = None  # why it is stale or outdated, and so has no scores


@dataclass(frozen=True)
class Status:
    folds: list[FoldStatus]
    untrained: list[str]  # configurations
    selection: Selection | None
    next_command: str
    model: str | None = None  # the configurations and folds that `predict` uses
    cross_validation: Evaluation | None = None  # that model's pooled out-of-fold scores, if they are known
    drafts: dict[str, bool] = field(default_factory=dict)  # those that wait, each with whether the user has edited it


def print_status(status: Status, plan: Plan, patients: Mapping[str, int]) -> None:
    show(f"{plan.name}: planned for {plan.length} a fold on {plan.budget.device.kind}, by default {plan.default}.")
    table = new_table("configuration", "fold", "state", "length", "Dice", "by label")
    for fold in status.folds:
        table.add_row(
            fold.configuration,
            fold.fold,
            f"{fold.state} at {fold.done:.0%}" if fold.state in ("stopped", "training") else fold.state,
            str(fold.length),
            "-" if fold.dice is None else f"{fold.dice:.4f}",
            ", ".join(f"{name} {dice:.3f}" for name, dice in fold.dice_by_label.items() if dice is not None),
        )
    if status.folds:
        show(table)
    for fold in status.folds:
        if fold.objection:
            show(f"Fold {fold.fold} of {fold.configuration} counts again once it is trained again: {fold.objection}.")
    if status.untrained:
        show(f"Not trained: {', '.join(status.untrained)}.")
    if status.selection:
        show(describe_selection(status.selection, plan.labels))
    if scores := status.cross_validation:
        _print_pooled(str(status.model), scores, patients)
    elif status.selection and any(fold.dice is not None for fold in status.folds):
        show(f"`predict` uses {status.model}. `report` scores that over all its folds.")
    if status.drafts:
        show(f"drafts/ has {counted(len(status.drafts), 'draft')}, and you have edited {sum(status.drafts.values())}.")
    show(f"Next: {status.next_command}")


def _print_pooled(model: str, scores: Evaluation, patients: Mapping[str, int]) -> None:
    headline = f"`predict` uses {model}. Over {counted(len(scores.labels), 'case')}, each left out of its fold"
    show(f"{headline}, its Dice is {scores.mean['dice'] or 0:.4f}.")
    more = [metric for metric in ("hd95", "nsd") if metric in scores.mean]
    table = new_table("label", "cases", "Dice", "deviation", "95% interval", *(HEADINGS[metric] for metric in more))
    for name, metrics in summarise(scores, patients).rows():
        if dice := metrics.get("dice"):
            deviation = "-" if dice.deviation is None else f"{dice.deviation:.3f}"
            span = "{:.3f} to {:.3f}".format(*dice.interval) if dice.interval else "-"
            means = (f"{metrics[metric].mean:.3f}" if metric in metrics else "-" for metric in more)
            table.add_row(name, str(dice.cases), f"{dice.mean:.3f}", deviation, span, *means)
    show(table)
    if not more:
        show("`report` adds HD95 and NSD.")
