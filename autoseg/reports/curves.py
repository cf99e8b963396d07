"""The section of a page that shows how each fold learnt."""

from collections.abc import Sequence

import numpy as np

from autoseg.reports.charts import chart
from autoseg.reports.html import Section
from autoseg.storage.workspace import Run

_WINDOW = 0.05  # the share of a run that each point of the smoothed loss is the mean of
_TEXT = (
    "Should it train longer? The learning rate falls to zero at a run's end, so every curve flattens there. A "
    "validation Dice that still rises in the second half suggests that a longer run would gain. One that stays level "
    "or falls while the loss goes on falling suggests that more cases would help more. That Dice is of a few fixed "
    "patches of the fold's validation cases: it is noisy, is not the model's score, and decides nothing. To be sure, "
    "train for longer in another workspace, and run autoseg compare. "
    "The loss is smoothed, and with Dice and cross-entropy it is perfect at -1."
)

_Series = dict[str, tuple[np.ndarray, np.ndarray]]


def smoothed(values: np.ndarray) -> np.ndarray:
    """Returns a centred moving average, which does not lag. Its window narrows at the ends."""
    reach, sums = max(1, round(_WINDOW * len(values) / 2)), np.append(0, values.cumsum())
    places = np.arange(len(values))
    starts, stops = np.maximum(places - reach, 0), np.minimum(places + reach + 1, len(values))
    return (sums[stops] - sums[starts]) / (stops - starts)


def curve_sections(runs: Sequence[Run]) -> list[Section]:
    """Returns a section for each configuration, with its folds' validation Dice beside their loss."""
    sections: list[Section] = []
    for name in dict.fromkeys(run.configuration for run in runs):
        curves = {run.fold: run.curves().series for run in runs if run.configuration == name}
        if not (folds := [fold for fold, series in curves.items() if series.get("loss")]):
            continue
        dices, losses, held_out = _Series(), _Series(), _Series()
        for fold in folds:
            for kind, series in (("validation Dice", dices), ("loss", losses), ("held-out loss", held_out)):
                if points := curves[fold].get(kind):
                    steps, values = np.array(points).T
                    series[f"fold {fold}"] = steps, smoothed(values) if kind == "loss" else values
        titles = ("Validation Dice of patches", "Dice", dices), ("Smoothed training loss", "loss", losses)
        charts = [
            chart(title, "step", unit, series, order=list(losses))
            for title, unit, series in (*titles, ("Held-out loss, for early stopping", "loss", held_out))
            if series
        ]
        text = "" if sections else _TEXT
        if lacking := [fold for fold in losses if fold not in dices]:
            text += (
                f" There is no validation Dice of {', '.join(lacking)}: that takes validation cases, and a run that is "
                "long enough to spare the time."
            )
        sections.append(Section(f"Learning curves of {name}", text.strip(), charts=charts))
    return sections
