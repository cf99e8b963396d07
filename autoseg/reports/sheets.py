"""CSV files, for spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from autoseg.evaluation.overlap import GEOMETRIC, METRICS, Evaluation

_NO_TEXT = re.compile(r"[\t\r]|\s*[=+\-@]|[\s\d.,]+%\s*$|\s*%[\s\d.,]+$")


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Returns CSV with the BOM that Excel needs for UTF-8.

    Text that would pass for a formula or a percentage gets an apostrophe.
    """

    def cell(value: object) -> object:
        if isinstance(value, str) and _NO_TEXT.match(value):
            return f"'{value}"
        return f"{value:.7g}" if isinstance(value, float) else value

    csv.writer(text := io.StringIO()).writerows([cell(value) for value in row] for row in rows)
    return text.getvalue().encode("utf-8-sig")


_COLUMNS = ("case", "label", "name", *METRICS, *GEOMETRIC)


def scores_csv(evaluation: Evaluation) -> bytes:
    """Returns a row for each label and region of each case. A region has no value."""
    rows: list[Sequence[object]] = [_COLUMNS]
    for case, labels in evaluation.labels.items():
        named = [(key, evaluation.names[key], scores) for key, scores in labels.items()]
        named += [("", name, scores) for name, scores in evaluation.regions[case].items()]
        rows += [(case, key, name, *map(scores.get, _COLUMNS[3:])) for key, name, scores in named]
    return encode_csv(rows)
