"""The series and the files of labels in a tree of DICOM files, whatever its folders and names."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autoseg.core.errors import AutosegError, first_few
from autoseg.io.dicom.headers import LABEL_MODALITIES, Instance, read_instance
from autoseg.io.dicom.index import remembered
from autoseg.io.dicom.planes import Plane
from autoseg.io.dicom.series import Series, volumes_of
from autoseg.io.faults import reading

_FIRST_TAGS = (b"\x08\0\0\0", b"\x08\0\5\0", b"\x08\0\x08\0", b"\x08\0\x16\0", b"\2\0\0\0UL\4\0")
_TOMOGRAPHIC = ("CT", "MR", "PT")


@dataclass
class Tree:
    volumes: list[Series] = field(default_factory=list)
    labels: list[Instance] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # each says what, and why
    problems: list[str] = field(default_factory=list)


def describe(instance: Instance) -> str:
    return f"the {instance.modality} series {instance.series or 'without a UID'} in {instance.path.parent}"


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() in (".dcm", ".ima", ".dicom"):
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(132)
    except OSError:
        return False
    # Old files have no preamble, and begin with one of the first tags.
    bare = start.startswith(_FIRST_TAGS) and path.suffix != ".raw" and not path.with_suffix(".hdr").exists()
    return start[128:] == b"DICM" or bare


def _listings(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder with the names of its files, following links, but into each folder once."""
    seen = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield Path(folder), sorted(name for name in files if name[0] != ".")


def files_under(root: Path, wanted: Callable[[str], object] = bool) -> Iterator[Path]:
    """Yields the files that are not hidden, and whose names are `wanted`."""
    return (folder / name for folder, names in _listings(root) for name in names if wanted(name))


def _read_files(paths: Iterable[Path]) -> list[Instance | str]:
    """Returns each DICOM file's header, or its problem."""
    found: list[Instance | str | None] = []
    for path in filter(is_dicom, paths):
        try:
            with reading(path):
                found.append(read_instance(path))
        except AutosegError as error:
            found.append(str(error))
    return list(filter(None, found))


def _read_folder(folder: Path, names: Sequence[str]) -> Iterator[Instance | str]:
    """Yields the same from the index. A file that had a problem is read again, so that the message is today's."""

    def rows() -> list[Any]:
        read = ((name, file) for name in names for file in _read_files([folder / name]))
        return [[name] if isinstance(file, str) else [name, *_packed(file)] for name, file in read]

    files = [os.path.join(folder, name) for name in names]
    for name, *row in remembered(f"folder {os.path.realpath(folder)}", files, rows) if names else ():
        yield from [_unpacked(folder / name, *row)] if row else _read_files([folder / name])


def _packed(instance: Instance) -> tuple[Any, Any]:
    return instance._replace(planes=())[1:], [plane[2:] for plane in instance.planes]


def _unpacked(path: Path, fields: Sequence[Any], planes: Sequence[Sequence[Any]]) -> Instance:
    def tuples(values: Sequence[Any]) -> list[Any]:
        return [tuple(value) if type(value) is list else value for value in values]

    instance = Instance(path, *tuples(fields))
    return instance._replace(planes=tuple(Plane(path, instance.uid, *tuples(plane)) for plane in planes))


def read_tree(*roots: Path) -> Tree:
    tree, instances = Tree(), []
    for root in roots:
        folders = itertools.starmap(_read_folder, _listings(root))
        for file in itertools.chain.from_iterable(folders) if root.is_dir() else _read_files([root]):
            if isinstance(file, str):
                tree.problems.append(file)
            else:
                instances.append(file)
    for files in _by_series(instances):
        tree.labels += {file.uid or file.path: file for file in files if file.modality in LABEL_MODALITIES}.values()
        unfit = {file.unfit: file for file in files if file.unfit}
        part = "part of " if any(file.planes for file in files) else ""
        tree.skipped += [f"{part}{describe(file)}: {why}" for why, file in unfit.items()]
        tree.volumes += volumes_of(files)
    _leave_out_extras(tree)
    taken = Counter[str]()
    for index, volume in enumerate(tree.volumes):  # an anonymiser may give several patients one UID
        taken[volume.name] += 1
        if taken[volume.name] > 1:
            tree.volumes[index] = replace(volume, name=f"{volume.name}_{taken[volume.name]}")
    return tree


def _by_series(instances: Sequence[Instance]) -> list[list[Instance]]:
    """Groups files by their series' UID. Where it is gone, or is new in every slice, the folder stands for it."""
    by_uid, by_folder = defaultdict[Hashable, list[Instance]](list), defaultdict[Hashable, list[Hashable]](list)
    for file in instances:
        by_uid[(file.series, file.patient) if file.series else file.path].append(file)
    for key, (file, *others) in list(by_uid.items()):
        if not others and len(file.planes) == 1 and file.planes[0].placed:
            by_folder[file.path.parent, file.patient, file.modality, file.series_number, file.description].append(key)
    for first, *keys in by_folder.values():
        if len(keys) > 1 or not by_uid[first][0].series:
            by_uid[first] += [by_uid.pop(key)[0] for key in keys]
    return list(by_uid.values())


def _leave_out_extras(tree: Tree) -> None:
    """Leaves out what scanners put beside their volumes: screenshots, fusions, the slice that tracks a bolus."""

    def flaw(volume: Series) -> str:
        first, last = volume.planes[0], volume.planes[-1]
        if volume.first.is_colour:
            return f"{describe(volume.first)}: it is in colour"
        if not first.placed:
            return f"{describe(volume.first)}: it has no position in the patient"
        return f"a single slice of {describe(volume.first)}" if first.position == last.position else ""

    flaws = {volume: flaw(volume) for volume in tree.volumes}
    proper = {volume.first.modality for volume in tree.volumes if not flaws[volume]}
    loose = Counter((v.first.series or v.first.path.parent) for v in tree.volumes if not v.planes[0].placed)
    tree.volumes = []
    for volume, why in flaws.items():
        modality, series = volume.first.modality, volume.first.series or volume.first.path.parent
        # Slices of a tomographic scan that have lost their positions are not each a scan.
        is_slice = modality in _TOMOGRAPHIC and not volume.planes[0].placed and loose[series] > 1
        if why and (is_slice or modality in proper or (proper and modality in ("OT", "SC", *_TOMOGRAPHIC))):
            tree.skipped.append(why)
        else:
            tree.volumes.append(volume)
    tree.skipped = list(dict.fromkeys(tree.skipped))


def only_series(path: Path) -> Series:
    """The one volume in a file or folder."""
    path.stat()
    tree = read_tree(path)
    if tree.problems:
        raise AutosegError(tree.problems[0])
    if len(tree.volumes) != 1:
        found = first_few([volume.name for volume in tree.volumes] or tree.skipped) or "no DICOM files"
        raise AutosegError(f"{path} holds {len(tree.volumes)} DICOM volumes ({found}). It must hold one.")
    return tree.volumes[0]
