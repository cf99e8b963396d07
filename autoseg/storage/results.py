"""Files of results that the user names. Earlier results may be replaced; any other file is the user's."""

import contextlib
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.core.files import read_json
from autoseg.storage.outputs import Output

_PAGE_MARK = b'<meta name="generator" content="autoseg">'


def _is_ours(path: Path, kind: str) -> bool:
    with contextlib.suppress(AutosegError), path.open("rb") as file:
        match kind:
            case "json":
                return {"format_version", "mean", "cases"} <= read_json(path, dict).keys()
            case "csv":  # people add to these
                return Output(path, "").state() == "current"
            case "html":
                return _PAGE_MARK in file.read(300)
            case "comparison":
                return Output(path, kind).state() == "current"
    return False


def check_replaceable(path: Path, kind: str) -> None:
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_ours(path, kind))):
        raise AutosegError(f"{path} exists and does not hold autoseg's scores as it wrote them. Choose another name.")
