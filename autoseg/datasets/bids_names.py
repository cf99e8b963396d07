"""The names of a BIDS dataset's labels, from its dseg.tsv."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.core.files import validate
from autoseg.core.limits import MAX_LABELS
from autoseg.datasets.scans import name_of
from autoseg.datasets.tables import read_tables
from autoseg.plans.labels import Labels


def labels_from_tables(files: Sequence[Path], root: Path) -> Labels | None:
    """Returns the labels in the tables that these files of labels inherit, if there are any."""
    tables_in = cache(lambda folder: sorted(folder.glob("*dseg.tsv"), key=lambda path: (-len(path.name), path)))

    def table_of(file: Path) -> Path | None:
        """Returns the nearest table whose entities the file has too."""
        folders = (root / folder for folder in file.relative_to(root).parents)
        words = set(name_of(file).split("_"))
        return next((t for folder in folders for t in tables_in(folder) if set(t.stem.split("_")) <= words), None)

    tables = {table: _read(table) for table in dict.fromkeys(filter(None, map(table_of, files)))}
    targets: dict[str, tuple[int, ...]] = {}
    names: dict[int, str] = {}
    for table, rows in tables.items():
        for value, name in rows.items():
            if targets.setdefault(name, (value,)) != (value,) or names.setdefault(value, name) != name:
                raise AutosegError(
                    f"{table} gives '{name}' the value {value}, and another dseg.tsv numbers its labels otherwise. "
                    "Renumber the labels alike in all cases."
                )
    if not 0 < len(targets) <= MAX_LABELS:  # a whole atlas' table declares nothing about these files
        return None
    return validate({"targets": {names[value]: (value,) for value in sorted(names)}}, Labels, next(iter(tables)))


def _read(path: Path) -> dict[int, str]:
    """Returns the names by value, without the background. A name that comes again has its value added."""
    for first, *rows in read_tables(path):
        if {"index", "name"} <= {*(headings := [heading.casefold() for heading in first])}:
            names: dict[int, str] = {}
            for index, name in ((row[headings.index("index")], row[headings.index("name")]) for row in rows):
                if not (index.isdecimal() and name) or int(index) in names:
                    raise AutosegError(
                        f"{path} has the row '{index} {name}'. Give each label its own index and a name."
                    )
                names[int(index)] = f"{name} ({index})" if name in names.values() else name
            return {value: name for value, name in names.items() if value}
    raise AutosegError(f"{path} lacks the columns index and name. Add them, or name the labels in a dataset.json.")
