"""Digests of cases' files: what a fold was trained and validated on."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from autoseg.core.errors import AutosegError, unreadable
from autoseg.core.files import digest, file_digest, read_json, write_json
from autoseg.core.record import Record
from autoseg.datasets.layouts import Case
from autoseg.datasets.splits import Split


def data_digest(split: Split, keys: Mapping[str, str]) -> str:
    """Returns a model's `data`, from each case's digest."""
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
        """Returns the digests by the cases' names."""
        count = len(self._known)
        keys = {case.name: case.digest(self._of_file) for case in cases}
        if len(self._known) > count:
            with contextlib.suppress(AutosegError):  # a workspace that cannot be written still predicts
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
