"""Atomic writes, validated JSON and content digests."""

import hashlib
import json
import os
import platform
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_json, to_jsonable_python

from autoseg.core.errors import AutosegError, several, unreadable, unwritable
from autoseg.core.limits import MAX_MODEL_BYTES, MAX_TEXT_BYTES
from autoseg.core.units import format_bytes

T = TypeVar("T")


def _host_prefix() -> str:
    return f".partial-{digest(platform.node())[:6]}-"


def partial_prefix() -> str:
    """Returns how the names of this process's unfinished files begin."""
    return f"{_host_prefix()}{os.getpid()}-"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to, with the same suffix. It replaces `path` once it is whole on the disk."""
    partial = path.with_name(f"{partial_prefix()}{uuid.uuid4().hex[:8]}{''.join(path.suffixes[-2:])[-20:]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep_once(path.parent.absolute())
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def sweep(folder: Path, pattern: str = "") -> None:
    """Removes what killed processes of this machine left half written, in the subfolders of that pattern."""
    for path in list(folder.glob(f"{pattern}{_host_prefix()}*")):
        if (pid := path.name.split("-")[2]).isdecimal() and not psutil.pid_exists(int(pid)):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


_sweep_once = cache(sweep)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def encode_json(value: Any) -> bytes:
    return (_layout(to_jsonable_python(value)) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, encode_json(value))


def _layout(value: Any, indent: str = "") -> str:
    """Indented JSON that keeps shapes and other short lists on one line, for people who edit plans."""
    flat = to_json(value).decode()
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = (f"{inner}{_layout(key)}: {_layout(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list) and len(flat) > 90:
        return "[\n" + ",\n".join(inner + _layout(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)


def read_limited(path: Path) -> bytes:
    """Reads a file of text, unless it is too large to be one."""
    try:
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise AutosegError(
                f"{path} has {format_bytes(size)}, and autoseg takes {format_bytes(MAX_TEXT_BYTES)} of text. "
                "Is it the right file?"
            )
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def read_json(path: Path, kind: type[T]) -> T:
    """Returns the file as a `kind`, or an error that names the file and each field at fault."""
    try:
        content = json.loads(read_limited(path))
    except UnicodeError as error:
        raise AutosegError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise AutosegError(f"{path} is not valid JSON: {error}.") from error
    return validate(content, kind, path)


def validate(content: Any, kind: type[T], source: Path) -> T:
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        faults = error.errors()
        if any(fault["loc"] == ("format_version",) for fault in faults):
            raise AutosegError(
                f"{source} has a format version that this autoseg does not know. Upgrade autoseg."
            ) from error
        problems = [
            f"{'.'.join(map(str, fault['loc'])) or 'the file'}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in faults
        ]
        raise several(f"{source} cannot be used:", problems) from error


def digest(*values: Any) -> str:
    """A short key that changes with the values, and with their order, which for regions decides what is painted."""
    text = json.dumps(to_jsonable_python(_essence(values)))
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _essence(value: Any) -> Any:
    """Drops the fields of records that have their default, so that stored digests outlive the adding of a field."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        value = {name: item for name, item in sorted(dict(value).items()) if item != fields[name].default}
    if isinstance(value, dict):
        return {key: _essence(item) for key, item in value.items()}
    return list(map(_essence, value)) if isinstance(value, list | tuple) else value


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:20]
    except OSError as error:
        raise unreadable(path, error) from error


def unused_path(folder: Path, name: str) -> Path:
    """`folder/N/name` with the first N that is free: a place to set something aside."""
    number = 1
    while os.path.lexists(path := folder / str(number) / name):
        number += 1
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def check_unpacked_size(path: Path) -> None:
    """Refuses a model's file that is too large. A zip file, as a checkpoint is too, has its sizes in its index."""
    try:
        size = path.stat().st_size
        with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
            size = max(size, sum(member.file_size for member in archive.infolist()))
    except OSError as error:
        raise unreadable(path, error) from error
    if size > MAX_MODEL_BYTES:
        raise AutosegError(
            f"{path} unpacks to {format_bytes(size)}, and autoseg takes models of {format_bytes(MAX_MODEL_BYTES)}. "
            "Is it the right file?"
        )
