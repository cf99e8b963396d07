"""Comparisons of models as tables: on the terminal, and as CSV, Markdown and LaTeX."""

from collections.abc import Callable, Sequence
from pathlib import Path

from autoseg.core.units import counted
from autoseg.evaluation.differences import Comparison, Difference
from autoseg.reports.sheets import encode_csv
from autoseg.reports.tables import new_table, show

_METHOD = (
    "Intervals are 95% bootstrap intervals over patients. p is of Wilcoxon's two-sided signed-rank test over patients, "
    "and for the labels has Holm's correction."
)
_SCOPE = (
    "The test is of these trained models, not of the methods behind them: it does not see how much another seed would "
    "change each. A large p does not show that two models are equal."
)


def short_names(comparisons: Sequence[Comparison]) -> dict[str, str]:
    """Returns each model's folder name by its path, or the paths themselves if those names are not distinct."""
    names = {path: Path(path).name for comparison in comparisons for path in (comparison.a, comparison.b)}
    return names if len(set(names.values()) - {"", ".."}) == len(names) else {path: path for path in names}


def rows_of(comparison: Comparison) -> list[tuple[str, Difference]]:
    return [*comparison.labels.items(), ("mean", comparison.mean)]


def format_p(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.4f}" if 0.0495 <= p < 0.0505 else f"{p:.3f}"


def _table(comparison: Comparison, names: dict[str, str]) -> tuple[list[str], list[list[str]], str]:
    """Returns the headings, the rows and the title."""

    def cells(row: Difference) -> list[str]:
        if row.p is None:
            return ["0", *"-----"]
        span = "{:+.4f} to {:+.4f}".format(*row.interval) if row.interval else "-"
        return [str(row.patients), f"{row.a:.4f}", f"{row.b:.4f}", f"{row.difference:+.4f}", span, format_p(row.p)]

    a, b, mean = names[comparison.a], names[comparison.b], comparison.mean
    title = f"Dice of {b} minus {a}, on {counted(mean.cases, 'case')} of {counted(mean.patients, 'patient')}."
    if comparison.spared:
        title += (
            f" A label that is rightly absent from one mask, and present in the other, counts as 1 there "
            f"({counted(comparison.spared, 'time')})."
        )
    headings = ["label", "patients", a, b, "difference", "95% interval", "p"]
    return headings, [[name, *cells(row)] for name, row in rows_of(comparison)], title


def print_comparisons(comparisons: Sequence[Comparison]) -> None:
    names = short_names(comparisons)
    for comparison in comparisons:
        headings, rows, title = _table(comparison, names)
        table = new_table(*headings)
        for row in rows:
            table.add_row(*row)
        show(title)
        show(table)
    show(f"{_METHOD}\n{_SCOPE}")


def comparisons_as(
    markup: Callable[[Sequence[str], Sequence[Sequence[str]], str], str], comparisons: Sequence[Comparison]
) -> bytes:
    """Returns a table in that markup for each comparison."""
    names = short_names(comparisons)
    tables = (_table(comparison, names) for comparison in comparisons)
    text = "\n".join(markup(headings, rows, f"{title} {_METHOD} {_SCOPE}") for headings, rows, title in tables)
    return text.encode(errors="replace")


def comparisons_csv(comparisons: Sequence[Comparison]) -> bytes:
    """Returns a row for each label and the mean of each comparison."""
    headings = "a", "b", "label", "cases", "patients", "dice_a", "dice_b", "difference", "low", "high", "p"
    rows: list[Sequence[object]] = [(*headings, "p_uncorrected")]
    for comparison in comparisons:
        for name, row in rows_of(comparison):
            numbers = row.cases, row.patients, row.a, row.b, row.difference, *(row.interval or (None, None))
            rows.append((comparison.a, comparison.b, name, *numbers, row.p, row.p_uncorrected))
    return encode_csv(rows)
