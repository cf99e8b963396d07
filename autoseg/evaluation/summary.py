"""The spread of a model's scores over its cases: deviations, and intervals over patients."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, stdev
from typing import Any

from autoseg.evaluation.intervals import interval
from autoseg.evaluation.overlap import Evaluation


@dataclass(frozen=True)
class Spread:
    cases: int
    mean: float
    deviation: float | None  # over the cases
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Summary:
    """Spreads by metric, of each label or region and of their mean. An undefined metric is left out."""

    targets: dict[str, dict[str, Spread]]
    mean: dict[str, Spread]

    def rows(self) -> list[tuple[str, dict[str, Spread]]]:
        """Returns the rows of a table. A single label is its own mean."""
        return [*self.targets.items(), ("mean", self.mean)] if len(self.targets) > 1 else [*self.targets.items()]

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"summary": fields["targets"], "summary_of_mean": fields["mean"]}


def summarise(
    evaluation: Evaluation, patients: Mapping[str, Hashable], metrics: Sequence[str] = ("dice", "hd95", "nsd")
) -> Summary:
    targets, target_means = evaluation.targets, evaluation.target_means

    def spreads(names: Sequence[str], means: Mapping[str, float | None]) -> dict[str, Spread]:
        found = {}
        for metric in metrics:
            if (mean := means.get(metric)) is not None:
                table = {case: [rows[name][metric] for name in names] for case, rows in targets.items()}
                known = {case: values for case, row in table.items() if (values := [v for v in row if v is not None])}
                deviation = stdev(map(fmean, known.values())) if len(known) > 1 else None
                found[metric] = Spread(len(known), mean, deviation, interval({c: table[c] for c in known}, patients))
        return found

    by_target = {name: spreads([name], means) for name, means in target_means.items()}
    return Summary(by_target, spreads(list(target_means), evaluation.mean))
