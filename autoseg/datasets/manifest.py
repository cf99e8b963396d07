"""A CSV file that lists the cases: a column for each channel, and for the label, the patient and the split."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import read_limited
from autoseg.datasets.annotation import Annotation, parse_labels, parse_slices
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.channels import LABEL_WORDS, is_generic, modality_of
from autoseg.datasets.scans import Scan, name_of
from autoseg.datasets.splits import Split
from autoseg.datasets.tables import Table, read_tables
from autoseg.io.formats import LabelFile, OrganFile, Source, path_of, suffix_of

MANIFEST_SUFFIXES = (".csv", ".tsv")
_LABEL_WORDS = (*LABEL_WORDS, "masks", "segmentations", "annotation", "ground")
_FILLERS = ("path", "file", "filename", "filepath", "id", "name", "number", "no")
_KINDS = {
    **dict.fromkeys(("case", ""), "case"),
    **dict.fromkeys(("group", "pid", "mrn"), "patient"),
    **{
        who + what: "patient"
        for who in ("patient", "pat", "subject", "subj", "participant", "person", "animal", "donor")
        for what in ("", "id", "uid", "identifier", "name", "code", "key", "number", "num", "no", "nr")
    },
    **dict.fromkeys(("split", "fold", "set", "subset", "partition"), "split"),
    "caseid": "case",
}
_ANNOTATIONS = {
    "labels": re.compile(r"(annotated|label+ed)(for|labels?|organs?|structures?|class(es)?)"),
    "slices": re.compile(r"(annotated|label+ed)slices?"),
}
_SPLITS = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "ts", "holdout"), "test"),
}
_NOTHING = ("", "-", "na", "n/a", "nan", "none", "null", "#n/a")


@dataclass(frozen=True)
class _Columns:
    channels: dict[int, str]
    labels: dict[int, str]  # with the organ that the heading names, if any
    others: dict[str, int]  # "case", "patient" and "split", and the annotated "labels" and "slices"
    ignored: list[str]


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in MANIFEST_SUFFIXES and path.is_file()


def add_cases(dataset: Dataset) -> None:
    """Adds the rows of the manifest that was given, or of the folder's manifest.csv."""
    paths = _manifests(dataset.root)
    try:
        if paths and (found := _read(paths[0])):
            _add_rows(dataset, paths[0], *found)
        elif is_manifest(dataset.root):
            raise AutosegError(
                f"{dataset.root} has no headings above a column of images. Begin it with a row such as: "
                "case,image,label,patient,split"
            )
    except AutosegError as error:
        dataset.problems.append(str(error))


def _manifests(root: Path) -> list[Path]:
    return [root] if is_manifest(root) else sorted(root.glob("[Mm]anifest.[ct]sv"))


def _words(heading: str) -> list[str]:
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading))
    return [word for word in words if word.casefold() not in _FILLERS]


def _plain(cell: str) -> str:
    """Returns a patient or a split without what typing and spreadsheets add: case, spaces, a full stop, `.0`."""
    text = "".join(filter(str.isprintable, "".join(unicodedata.normalize("NFKC", cell).casefold().split())))
    return re.sub(r"\.$|(?<=[0-9])[.,]0$", "", text)


def _read(path: Path) -> tuple[_Columns, Table] | None:
    """Returns the columns and the rows. The headings lie above the first row that names a file."""

    def is_file(cell: str) -> bool:
        place = Path(cell.replace("\\", "/"))
        return bool(suffix_of(place)) or (bool(place.name) and os.path.isdir(path.parent / place))

    def files_in(table: Table) -> int:
        return sum(is_file(cell) and len(table[0]) > 1 and not re.search(r"[;\t|]", cell) for r in table for cell in r)

    table = max(read_tables(path), key=files_in, default=[])
    # A heading such as `labels` may be a folder's name too, but it does not look like a path.
    starts = (n for n, row in enumerate(table) if any(is_file(c) and (n or suffix_of(Path(c))) for c in row))
    first = next((n for n in starts if not any(_is_heading(cell) for cell in table[n])), 0)
    if not first:
        return None
    headings = max(reversed(table[:first]), key=lambda row: sum(map(_is_heading, row)))  # not a title, nor units
    rows = [row for row in table[first:] if row != headings]
    columns = _Columns({}, {}, {}, [])
    for number, heading in enumerate(headings):
        words = _words(heading)
        organ = [word for word in words if word.casefold() not in _LABEL_WORDS]
        holds_files = any(is_file(row[number]) for row in rows)
        cells = {_plain(row[number]) for row in rows} - {""}
        kind = "split" if cells and cells <= _SPLITS.keys() else _KINDS.get("".join(words).casefold())
        stated = [key for key, pattern in _ANNOTATIONS.items() if pattern.fullmatch("".join(words).casefold())]
        if stated and not any(suffix_of(Path(row[number])) for row in rows):
            columns.others[stated[0]] = number
        elif kind and heading and (words or not holds_files):
            if kind not in columns.others or words:
                columns.others[kind] = number
        elif organ != words and (holds_files or not organ):
            columns.labels[number] = "_".join(organ)
        elif holds_files:
            columns.channels[number] = "_".join(words)
        elif heading and cells:
            columns.ignored.append(heading)
    return (columns, rows) if columns.channels else None


def _is_heading(cell: str) -> bool:
    return "".join(_words(cell)).casefold() in ("case", "patient", "split", "image", "images", *_LABEL_WORDS)


def _add_rows(dataset: Dataset, path: Path, columns: _Columns, rows: Table) -> None:
    files = [*columns.channels, *columns.labels]
    rows = [[*("" if cell.casefold() in _NOTHING else cell for cell in row)] for row in rows]
    rows = [row for row in rows if any(row[column] for column in files)]  # not a footer or a remark
    locate = _locator(path.parent, [row[column] for row in rows for column in files if row[column]])
    if len(columns.labels) > 1 and len(set(columns.labels.values()) - {""}) < len(columns.labels):
        raise AutosegError(f"{path} has several columns of labels. Keep one, or head each like 'label liver'.")
    if empty := next((row for row in rows if not all(row[column] for column in columns.channels)), None):
        raise AutosegError(f"{path} has a row that lacks an image: {', '.join(filter(None, empty))}. Fill it in.")
    headings = tuple(columns.channels.values())
    unnamed = all(map(is_generic, headings))
    channels = () if unnamed or (len(headings) == 1 and not modality_of(headings[0])) else headings
    sources = [tuple(locate(row[column]) for column in columns.channels) for row in rows]
    stated = {kind: [row[column] for row in rows] for kind, column in columns.others.items()}
    names = stated["case"] if all(stated.get("case", [""])) else _names([files[0] for files in sources])
    splits = {}
    for number, (row, name) in enumerate(zip(rows, names, strict=True)):
        scan = Scan(name, sources[number], channels)
        patient = _plain(stated["patient"][number]) if "patient" in stated else ""
        labels: list[LabelFile] = [
            OrganFile(locate(row[column]), organ) if len(columns.labels) > 1 else locate(row[column])
            for column, organ in columns.labels.items()
            if row[column]
        ]
        if PureWindowsPath(name).name != name:
            dataset.problems.append(f"The case name {name} in {path} is not a file name. Rename it.")
        elif missing := [row[column] for column in files if row[column] and not locate(row[column]).exists()]:
            dataset.problems.append(f"{path} names {missing[0]}, which is not at {locate(missing[0])}. Correct it.")
        elif not labels:
            is_test = "split" in stated and _SPLITS.get(_plain(stated["split"][number])) == "test"
            dataset.add_unlabelled(scan, patient or None, is_test=is_test)
        else:
            splits[name] = _split_of(stated["split"][number], name, path) if any(stated.get("split", ())) else "train"
            annotation = _annotation({kind: cells[number] for kind, cells in stated.items()}, name, path)
            case = Case(scan, tuple(labels), patient or None, annotation)
            (dataset.held_out if splits[name] == "test" else dataset.cases).append(case)
    if columns.ignored:
        dataset.notes.append(f"These columns of {path} play no part: {first_few(columns.ignored)}.")
    if "patient" in stated and (alone := [case.name for case in dataset.cases if not case.patient]):
        dataset.notes.append(f"{path} gives no patient for {first_few(alone)}: each counts as a patient of its own.")
    holders: dict[Path, Case] = {}
    for case in (*dataset.cases, *dataset.held_out):
        other = holders.setdefault(case.label, case)
        if other is not case and not (case.patient and case.patient == other.patient):
            dataset.problems.append(
                f"{path} gives {case.label} to both {other.name} and {case.name}. Correct it, or give them one patient."
            )
    dataset.channels_are_chosen = dataset.is_listed = True
    training = sorted(name for name, split in splits.items() if split != "test")
    folds = sorted({splits[name] for name in training} - {"train"}, key=lambda fold: (len(fold), fold))
    dataset.splits = [
        Split(
            train=tuple(n for n in training if splits[n] != fold), val=tuple(n for n in training if splits[n] == fold)
        )
        for fold in folds
    ] or None


def _annotation(cells: dict[str, str], case: str, path: Path) -> Annotation:
    labels, slices = cells.get("labels"), cells.get("slices")
    try:
        return Annotation(parse_labels(labels) if labels else None, parse_slices(slices) if slices else None)
    except AutosegError as error:
        raise AutosegError(f"{path}, for {case}: {error}") from None


def _split_of(cell: str, case: str, path: Path) -> str:
    """Returns train, val, test, or the number of the fold that validates on the case."""
    if fold := re.fullmatch(r"(?:fold_?)?0*([0-9]+)", _plain(cell)):
        return fold[1]
    if _plain(cell) not in _SPLITS:
        raise AutosegError(f"{path} gives {case} the split '{cell}'. Write train, val, test or a fold's number.")
    return _SPLITS[_plain(cell)]


def _shared_depth(folders: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))


def _locator(folder: Path, cells: Sequence[str]) -> Callable[[str], Path]:
    """Returns what finds a cell's file. Paths from another machine lose the folders that they all begin with."""
    parts = [PureWindowsPath(cell).parts for cell in cells]
    shared = _shared_depth([path[:-1] for path in parts])
    is_foreign = all(PureWindowsPath(cell).root for cell in cells) and not any(map(os.path.exists, cells))

    def moved(cell: str, dropped: int) -> Path:
        return folder.joinpath(*PureWindowsPath(cell).parts[dropped:])

    for dropped in range(1, shared + 1) if is_foreign else ():
        if any(moved(cell, dropped).exists() for cell in cells):
            return partial(moved, dropped=dropped)
    return lambda cell: folder / Path(cell.replace("\\", "/")).expanduser()


def _names(paths: Sequence[Path]) -> list[str]:
    """Names the cases after their files, or their folders, or else after as much of the path as tells them apart."""
    stems = [name_of(path).removesuffix("_0000") for path in paths]
    folders = [path.parent.parts for path in paths]
    shared = _shared_depth(folders)
    places = ["_".join(parts[shared:]) for parts in folders]
    choices = stems, places, [f"{place}_{stem}".lstrip("_") for place, stem in zip(places, stems, strict=True)]
    return next((names for names in choices if all(names) and max(Counter(names).values()) == 1), stems)


def with_labels(root: Path, case: Case, same_patient: Sequence[Scan]) -> tuple[Path, bytes]:
    """Returns the manifest, and its content with the case's labels filled in. No other line changes.

    Beside stated splits, a row without one takes that of the first of its patient's other scans, or else `train`.
    """
    found = _read(path := _manifests(root)[0])
    assert found
    (columns, rows), lines = found, read_limited(path).decode().splitlines(keepends=True)
    images = [row[column] for row in rows for column in columns.channels if row[column]]
    locate, first = _locator(path.parent, images), next(iter(columns.channels))
    row_of: dict[Source, list[str]] = {locate(row[first]): row for row in rows if row[first]}
    row = next(row_of[source] for source in case.scan.sources if source in row_of)
    files = {file.name if isinstance(file, OrganFile) else "": path_of(file) for file in case.labels}
    cells = {
        column: Path(os.path.relpath(files.get(organ) or files[""], path.parent)).as_posix()
        for column, organ in columns.labels.items()
        if organ in files or len(columns.labels) == 1
    }
    if (split := columns.others.get("split")) is not None and row[split].casefold() in _NOTHING:
        theirs = (row_of[source][split] for scan in same_patient for source in scan.sources if source in row_of)
        if any(other[split].casefold() not in _NOTHING for other in rows):
            cells[split] = next((cell for cell in theirs if cell.casefold() not in _NOTHING), "train")
    for number, line in enumerate(lines):
        for delimiter in ",;\t|":
            old = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            old += [""] * (len(row) - len(old))
            if [unicodedata.normalize("NFC", cell).strip() for cell in old[: len(row)]] == row:
                writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="")
                writer.writerow(cells.get(column, cell) for column, cell in enumerate(old))
                lines[number] = text.getvalue() + line[len(line.rstrip("\r\n")) :]
    return path, "".join(lines).encode()
