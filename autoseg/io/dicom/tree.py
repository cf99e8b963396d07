"""The series and the files of labels in a tree of DICOM files, whatever its folders and names."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.io.dicom.headers import LABEL_MODALITIES, Instance, read_instance
from autoseg.io.dicom.series import Series, volumes_of
from autoseg.io.faults import reading


@dataclass
class Tree:
    volumes: list[Series] = field(default_factory=list)
    labels: list[Instance] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # each says what, and why
    problems: list[str] = field(default_factory=list)


def describe(instance: Instance) -> str:
    return f"the {instance.modality} series {instance.series} in {instance.path.parent}"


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
    bare = start[:2] == b"\x08\x00" and start[2:4] in (b"\0\0", b"\5\0", b"\x08\0") and path.suffix != ".raw"
    return start[128:] == b"DICM" or bare


def files_under(root: Path) -> Iterator[Path]:
    """Yields the files that are not hidden, following links, but into each folder once."""
    seen = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield from (Path(folder, name) for name in sorted(files) if name[0] != ".")


def read_tree(*roots: Path) -> Tree:
    tree, by_series = Tree(), defaultdict[str, list[Instance]](list)
    for path in filter(is_dicom, (p for root in roots for p in (files_under(root) if root.is_dir() else [root]))):
        try:
            with reading(path):
                if instance := read_instance(path):
                    by_series[instance.series].append(instance)
        except AutosegError as error:
            tree.problems.append(str(error))
    for instances in by_series.values():
        tree.labels += {file.uid: file for file in instances if file.modality in LABEL_MODALITIES}.values()
        unfit = {file.unfit: file for file in instances if file.unfit}
        part = "part of " if any(file.planes for file in instances) else ""
        tree.skipped += [f"{part}{describe(file)}: {why}" for why, file in unfit.items()]
        tree.volumes += volumes_of(instances)
    single = [volume for volume in tree.volumes if len({plane.position for plane in volume.planes}) == 1]
    if len(single) < len(tree.volumes):  # such as the slice that watches a bolus arrive
        tree.skipped += dict.fromkeys(f"a single slice of {describe(volume.first)}" for volume in single)
        tree.volumes = [volume for volume in tree.volumes if volume not in single]
    return tree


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
