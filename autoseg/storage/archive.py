"""An exported model: one zip file with a manifest, and its folds as they lie in a workspace."""

import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Annotated, Literal

from pydantic import Field

from autoseg.core.errors import AutosegError
from autoseg.core.files import atomic, check_unpacked_size, file_digest, read_json
from autoseg.core.record import Record
from autoseg.plans.selection import ComponentFilter
from autoseg.storage.workspace import Run, Workspace

MANIFEST = "autoseg-model.json"
_FOLD_FILE = re.compile(r"models/[\w-]+/fold_\w+/((model|region|provenance)\.json|weights\.safetensors)")
Name = Annotated[str, Field(pattern=r"^[\w-]+$")]


class Manifest(Record):
    format_version: Literal[1] = 1
    members: dict[Name, Annotated[tuple[Name, ...], Field(min_length=1)]] = Field(min_length=1, max_length=2)  # folds
    postprocessing: tuple[ComponentFilter, ...]
    fast: bool


def files_of(run: Run) -> dict[str, Path]:
    """Returns the files that prediction needs of a fold and of its coarse stage, by their names in an archive."""
    runs = filter(None, (run, run.previous()))
    paths = [path for stage in runs for path in (stage.model_file, stage.weights_file, stage.region_file)]
    paths.append(run.provenance_file)
    return {"/".join(("models", *path.parts[-3:])): path for path in paths if path.exists()}


def write_archive(path: Path, contents: Mapping[str, bytes | Path]) -> None:
    """Writes a zip file without dates, so that one model always gives one file."""
    with atomic(path) as partial:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, content in contents.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, content if isinstance(content, bytes) else content.read_bytes())
        # An earlier model may be all that is left of its training.
        if path.exists() and not (path.is_file() and file_digest(path) == file_digest(partial)):
            raise AutosegError(f"{path} exists and is not this model. Remove it, or choose another -o.")


def is_archive(path: Path) -> bool:
    """Whether the path is an exported model, packed or unpacked."""
    return path.is_file() or (path / MANIFEST).is_file()


@contextmanager
def open_archive(path: Path) -> Iterator[tuple[Manifest, list[list[Run]]]]:
    """Yields the manifest, and each member's folds."""
    with tempfile.TemporaryDirectory(prefix="autoseg-") as scratch:
        root = path if path.is_dir() else _unpack(path, Path(scratch))
        try:
            manifest = read_json(root / MANIFEST, Manifest)
            members = [[Workspace(root).run(name, fold) for fold in folds] for name, folds in manifest.members.items()]
            if any(len({run.model().family for run in runs}) > 1 for runs in members):
                raise AutosegError(f"{root} holds folds of different models. Export it again.")
            yield manifest, members
        except AutosegError as error:
            raise AutosegError(str(error).replace(scratch, str(path))) from error


def _unpack(path: Path, folder: Path) -> Path:
    check_unpacked_size(path)
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if (parts := PureWindowsPath(name)).anchor or ".." in parts.parts:
                    raise AutosegError(f"{path} holds {name!r}, a path that leaves its folder. Do not trust this file.")
            if MANIFEST not in archive.namelist():
                raise AutosegError(
                    f"{path} is no model from `autoseg export`. If it is nnU-Net's, unpack it and give its folder."
                )
            archive.extractall(folder, [MANIFEST, *filter(_FOLD_FILE.fullmatch, archive.namelist())])
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise AutosegError(f"{path} is cut short, damaged or no exported model ({error}). Copy it again.") from error
    return folder
