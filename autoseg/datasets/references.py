"""A case's labels as a model sees them, and which files a model was made from."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from autoseg.datasets.labels import values_in
from autoseg.datasets.layouts import Case
from autoseg.datasets.scans import load_scan
from autoseg.datasets.splits import Split
from autoseg.errors import AutosegError, unreadable
from autoseg.images.formats import read_mask
from autoseg.images.placement import place
from autoseg.images.volume import Volume
from autoseg.plans.model import Segmenter
from autoseg.plans.record import Record
from autoseg.storage.files import digest, file_digest, read_json, write_json


def load_case(case: Case, model: Segmenter) -> tuple[Volume, np.ndarray]:
    """The scan, and its reference."""
    scan = load_scan(case.scan, model.preparation.channel_names)
    return scan, load_reference(case, scan, model)


def load_reference(case: Case, on: Volume, model: Segmenter) -> np.ndarray:
    """The labels that the model learns, on the grid of the case's scan or of a mask of it."""
    labels, mask = model.labels, place(read_mask(case.label), on)[0]
    if labels.alias is not None:
        mask = np.where(mask == labels.alias, labels.values[0], mask)
    if saliency := model.configuration.saliency:
        labels.check_declared(values_in(mask), case.label)
        mask = labels.isolate(mask, saliency.label)
    return mask


def data_digest(split: Split, keys: Mapping[str, str]) -> str:
    """A model's `data`, from each case's digest."""
    return digest([keys[name] for name in split.train], {name: keys[name] for name in split.val})


class _Digests(Record):
    format_version: Literal[1] = 1
    by_status: dict[str, str]


class Contents:
    """Digests of cases' files. A file is read again only when its size or one of its times has changed."""

    def __init__(self, cache: Path) -> None:
        self._path = cache / "digests.json"
        self._known: dict[str, str] = {}
        with contextlib.suppress(AutosegError):
            self._known = read_json(self._path, _Digests).by_status

    def of(self, cases: Iterable[Case]) -> dict[str, str]:
        """By the cases' names."""
        keys = {case.name: digest(*map(self._of_file, (*case.scan.files, case.label))) for case in cases}
        write_json(self._path, _Digests(by_status=self._known))
        return keys

    def _of_file(self, path: Path) -> str:
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from error
        key = digest(ascii(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if key not in self._known:
            self._known[key] = file_digest(path)
        return self._known[key]
