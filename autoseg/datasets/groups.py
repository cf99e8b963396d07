"""The CSV that says which cases belong to one patient."""

import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.progress import warn
from autoseg.datasets.scans import name_of, split_channel
from autoseg.datasets.tables import read_tables

_GROUP_WORDS = ("patient", "group", "subject")


def read_groups(path: Path, cases: Sequence[str], others: Collection[str] | None = ()) -> dict[str, str]:
    """Returns the group of each case. The column of cases is known by its content, the other by its heading.

    `others` are the scans that it may name too, such as those without labels. With None, it may name any.
    """
    names = [*sorted(others or ()), *cases]
    known = {name.casefold(): name for name in names} | {name: name for name in names}

    def case_of(cell: str) -> str | None:
        name = name_of(Path(cell.replace("\\", "/")))
        spellings = (cell, name, name.casefold(), split_channel(name)[0].casefold())
        return next((known[spelling] for spelling in spellings if spelling in known), None)

    def distinct_cases(choice: tuple[list[list[str]], int]) -> int:
        return len({case_of(row[choice[1]]) for row in choice[0]} - {None})

    choices = [(rows, column) for rows in read_tables(path) for column in range(len(rows[0])) if len(rows[0]) > 1]
    if not choices or not distinct_cases(best := max(choices, key=distinct_cases)):
        raise AutosegError(f"{path} names no case of the dataset. Write rows such as: {cases[0]},patient_1")
    rows, column = best
    first = next(number for number, row in enumerate(rows) if case_of(row[column]))
    group_column = _group_column(rows[:first], rows[first:], column, path)
    cells = [unicodedata.normalize("NFKC", row[group_column]).casefold().rstrip(".") for row in rows]
    # A row above the first case is a heading, unless it shares its group with another: then its case is mistyped.
    first = next(n for n, cell in enumerate(cells) if n == first or (cell and cells.count(cell) > 1))
    groups: dict[str, str] = {}
    for row, group in zip(rows[first:], cells[first:], strict=True):
        case = case_of(row[column])
        if case and group and groups.setdefault(case, group) != group:
            raise AutosegError(f"{path} puts {case} in two groups, {groups[case]} and {group}. Keep one.")
    if missing := [case for case in cases if case not in groups]:
        shown = first_few(missing)
        # Rows to spare beside cases that are missing suggest a typing error, which would split a patient.
        spare = [row[column] for row in rows[first:] if row[column] and not case_of(row[column])]
        if spare and others is not None:
            raise AutosegError(
                f"{path} names {spare[0]}, which is not a case, and gives no group for {shown}. Correct the names."
            )
        warn(f"{path} gives no group for {shown}: each counts as a patient of its own.")
    return groups


def _group_column(head: list[list[str]], body: list[list[str]], case_column: int, path: Path) -> int:
    columns = [c for c in range(len(body[0])) if c != case_column and any(row[c] for row in body)]
    if len(columns) > 1:
        headings = [(c, row[c].casefold()) for row in head for c in columns]
        for word in _GROUP_WORDS:
            if named := [c for c, heading in headings if heading.removesuffix("id").strip(" _-") == word]:
                return named[0]
    if len(columns) != 1:
        raise AutosegError(f"{path} does not say which column holds the patients. Head it 'patient'.")
    return columns[0]
