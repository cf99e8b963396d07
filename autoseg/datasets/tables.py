"""CSV files as spreadsheets save them."""

import csv
import io
import unicodedata
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.core.files import read_limited

Table = list[list[str]]


def read_tables(path: Path) -> list[Table]:
    """Returns the file's rows as each usual delimiter would split them. Only the content tells which is meant."""
    try:
        text = unicodedata.normalize("NFC", read_limited(path).decode("utf-8-sig"))
    except UnicodeError as error:
        raise AutosegError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    return [table for delimiter in ",;\t|" if (table := _rows(text, delimiter, path))]


def _rows(text: str, delimiter: str, path: Path) -> Table:
    """Returns the rows that hold anything, stripped and padded to one length."""
    try:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = [cells for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise AutosegError(f"{path} is not a CSV file: {error}.") from error
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]
