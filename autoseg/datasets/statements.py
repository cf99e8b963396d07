"""Giving each case what dataset.json says that it was annotated for."""

import contextlib
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Generic, TypeVar

from autoseg.core.errors import AutosegError
from autoseg.datasets.annotation import Annotation, parse_labels, parse_slices
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.description import Description
from autoseg.datasets.paired import TEST_FOLDERS, in_paired_folders
from autoseg.datasets.scans import name_of
from autoseg.plans.labels import Labels

T = TypeVar("T")


class _Table(Generic[T]):
    """One key of dataset.json. Its own keys are cases, shell patterns, or folders."""

    def __init__(self, title: str, entries: Mapping[str, object], parse: Callable[[object], T]) -> None:
        self.title, self.unused = title, {_folded(key): key for key in entries}
        self._entries: dict[str, T] = {}
        for key, stated in entries.items():
            try:
                self._entries[_folded(key)] = parse(stated)
            except AutosegError as error:
                raise AutosegError(f"{title} of dataset.json, for {key}: {error}") from None
        # Whether each is for paths. Without a slash, `l*` is for the livers and not for all in labels/.
        self._patterns = {_folded(key): bool(set(key) & set("/\\")) for key in entries if set(key) & set("*?[")}

    def find(self, name: str, places: Sequence[Path]) -> T | None:
        """Returns the entry for a case with files at those relative paths. Its name counts first, and `*` last."""
        paths = [_folded(part.as_posix()) for place in places for part in (place, *place.parents[:-1])]
        files = (_folded(part) for place in places for part in (place.name, name_of(place)))
        names = [_folded(name), *(file for file in files if file.startswith(_folded(name)))]
        exact = [key for key in names if key in self._entries]
        wider = [key for key in paths if key in self._entries]
        for key, is_path in self._patterns.items():
            wider += [key] if any(fnmatchcase(text, key) for text in (paths if is_path else names[:1])) else []
        for key in (*exact, *wider):
            self.unused.pop(key, None)
        keys = exact[:1] or [key for key in wider if key != "*"] or wider
        if other := next((key for key in keys if self._entries[key] != self._entries[keys[0]]), None):
            raise AutosegError(
                f"{self.title} of dataset.json has both {keys[0]} and {other} for {name}. Narrow one, or name the case."
            )
        return self._entries[keys[0]] if keys else None


def _folded(key: str) -> str:
    return unicodedata.normalize("NFC", key).strip().casefold().replace("\\", "/").removeprefix("./").rstrip("/")


class Statements:
    """What a dataset.json in the folder `root` says of its cases, with the `labels` that it declares."""

    def __init__(self, description: Description, labels: Labels | None, root: Path) -> None:
        def parse(stated: object) -> tuple[str | int, ...] | None:
            return self._resolved(Annotation(parse_labels(stated))).labels

        self._declared, self._root = labels, root.absolute()
        self._labels = _Table("annotated_labels", description.annotated_labels, parse)
        self._slices = _Table("annotated_slices", description.annotated_slices, parse_slices)

    def of(self, name: str, files: Sequence[Path], listed: Annotation | None = None) -> Annotation:
        """Returns the annotation of the case with that name and those files. What a manifest has `listed` wins."""
        paths = (file.absolute() for file in files)
        places = [path.relative_to(self._root) for path in paths if path.is_relative_to(self._root)]
        labels, slices = self._labels.find(name, places), self._slices.find(name, places)
        try:
            listed = self._resolved(listed or Annotation())
        except AutosegError as error:
            raise AutosegError(f"The annotated labels of {name}: {error}") from None
        return Annotation(listed.labels or labels, listed.slices or slices)

    @property
    def unused(self) -> list[str]:
        """A problem for each key that no case has matched so far."""
        return [
            f"{table.title} of dataset.json names {key}, which is no case's name, pattern or folder. Correct it."
            for table in (self._labels, self._slices)
            for key in table.unused.values()
        ]

    def _resolved(self, annotation: Annotation) -> Annotation:
        return annotation.resolved(self._declared) if self._declared else annotation


def add_annotations(dataset: Dataset) -> None:
    """Gives the cases their annotations, and lists what is wrong with those."""
    description, cases = dataset.description, (*dataset.cases, *dataset.held_out)
    if not cases or not (description.has_annotations or any(case.annotation for case in cases)):
        return
    try:
        statements = _statements(dataset)
    except AutosegError as error:
        dataset.problems.append(str(error))
        return
    _annotate(dataset, statements)
    if statements.unused and not dataset.problems:  # they may be for cases that are not trained on
        test = in_paired_folders(dataset, TEST_FOLDERS)
        _annotate(test, statements)
        for scan in (*dataset.unlabelled, *test.unlabelled):
            with contextlib.suppress(AutosegError):
                statements.of(scan.name, [scan.path])
        dataset.problems += statements.unused


def paired_test_set(dataset: Dataset) -> Dataset:
    """Returns the cases in imagesTs/ and labelsTs/, with their annotations."""
    _annotate(test := in_paired_folders(dataset, TEST_FOLDERS), _statements(dataset))
    return test


def _statements(dataset: Dataset) -> Statements:
    folder = dataset.root if dataset.root.is_dir() else dataset.root.parent
    return Statements(dataset.description, dataset.labels, folder)


def _annotate(dataset: Dataset, statements: Statements) -> None:
    def annotated(case: Case) -> Case:
        try:
            return replace(case, annotation=statements.of(case.name, [case.label, case.scan.path], case.annotation))
        except AutosegError as error:
            dataset.problems.append(str(error))
            return replace(case, annotation=Annotation())

    for cases in (dataset.cases, dataset.held_out):
        cases[:] = map(annotated, cases)
