"""A workspace at a glance."""

from dataclasses import dataclass
from typing import Literal

from autoseg.plans.plan import Length, Plan
from autoseg.plans.selection import Selection
from autoseg.reports.tables import describe_selection, new_table, show


@dataclass(frozen=True)
class FoldStatus:
    configuration: str
    fold: str
    state: Literal["finished", "stale", "stopped", "training"]
    length: Length
    done: float
    dice: float | None
    dice_by_label: dict[str, float | None]


@dataclass(frozen=True)
class Status:
    folds: list[FoldStatus]
    untrained: list[str]  # configurations
    selection: Selection | None
    next_command: str


def print_status(status: Status, plan: Plan) -> None:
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
    if any(fold.state == "stale" for fold in status.folds):
        show("A stale fold was trained on a coarse stage that has changed since. It is not used until trained again.")
    if status.untrained:
        show(f"Not trained: {', '.join(status.untrained)}.")
    if status.selection:
        show(describe_selection(status.selection, plan.labels))
    show(f"Next: {status.next_command}")
