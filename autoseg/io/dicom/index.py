"""What has been read of DICOM headers, kept in the user's cache so that an export is read once."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from autoseg.core.errors import AutosegError
from autoseg.core.files import write_bytes

_FORMAT_VERSION = 1  # raise it whenever a header is read differently


def remembered(what: str, files: Iterable[str | Path], compute: Callable[[], Any]) -> Any:
    """Returns `compute()`, which gives JSON's types, or what it gave before if none of the files has changed since."""
    state = hashlib.sha256(f"{_FORMAT_VERSION}".encode())
    for file in files:
        try:
            status = os.stat(file)
        except OSError:
            return compute()
        state.update(f"{os.path.basename(file)!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
    name = hashlib.sha256(os.fsencode(what)).hexdigest()[:24]
    path = platformdirs.user_cache_path("autoseg") / "dicom" / f"{name}.json"
    with suppress(OSError, ValueError, KeyError):
        return json.loads(path.read_bytes())[state.hexdigest()]
    value = compute()
    with suppress(AutosegError):  # without a cache, commands only start more slowly
        write_bytes(path, json.dumps({state.hexdigest(): value}, separators=(",", ":")).encode())
    return value
