"""The scans in what a user gives to `predict`: a file, a folder of scans or of cases, or a tree of DICOM."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autoseg.core.errors import AutosegError, several
from autoseg.datasets.channels import LABEL_WORDS, channel_key, split_word
from autoseg.datasets.layouts import folders_in, match_layout
from autoseg.datasets.scans import Scan, by_case, by_named_channels, name_of, open_case_folder, split_channel
from autoseg.io.dicom.tree import describe, is_dicom, read_tree
from autoseg.io.formats import KNOWN_FORMATS, SEGMENTS_SUFFIX, format_of, list_images, open_source


@dataclass
class Inputs:
    scans: list[Scan]
    skipped: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # files that cannot even be told apart


def find_scans(source: Path, channels: Sequence[str], modality: str | None = None, *, pictures: bool = False) -> Inputs:
    """Returns the scans for a model of these channels. Of DICOM it takes the volumes of `modality`, or all."""
    if not source.is_dir() and not (format_of(source) == "dicom" and is_dicom(source)):
        scans = _group(_files(source.parent), channels) if len(channels) > 1 else []
        return Inputs([scan for scan in scans if source in scan.sources] or _group([source], channels))
    if source.is_dir() and (dataset := match_layout(source, dicom=False)).cases:
        scans = [*(case.scan for case in dataset.cases), *dataset.unlabelled]
        known = {file for scan in scans for file in scan.files} | {case.label for case in dataset.cases}
        if known >= set(_files(source)) and all(len(scan.sources) <= len(channels) for scan in scans):
            return Inputs(sorted(scans, key=lambda scan: scan.name), dataset.notes)
    found, paths = Inputs([]), []
    if source.is_dir():
        folders = folders_in(source)
        numbered = [folder for files in by_case(folders).values() for folder in files] if len(channels) > 1 else []
        paths = _files(source)
        found.scans = _in_folders([source.resolve()], channels, nested=False) or _group(paths + numbered, channels)
    if not pictures and (len(channels) == 1 or not found.scans):
        _add_dicom(found, source, modality)
    if source.is_dir():
        nested = _in_folders(folders, channels, nested=True) if not paths and not found.scans else []
        found.scans += nested
        used = {file.parent for scan in found.scans for file in scan.files}
        why = "it is not one case's scan" if nested else "give it with -i by itself"
        found.skipped += [f"{folder}: {why}" for folder in folders if folder not in used and _files(folder)]
    if not found.scans:
        if found.skipped or found.problems:
            raise several(f"{source} holds no scan that the model can take:", found.problems + found.skipped)
        raise AutosegError(f"{source} holds no scans: {KNOWN_FORMATS}. Only DICOM may lie at any depth.")
    found.scans.sort(key=lambda scan: scan.name)
    return found


def _files(folder: Path) -> list[Path]:
    paths = list_images(folder)
    return [path for path in paths if format_of(path) != "dicom" and not path.name.lower().endswith(SEGMENTS_SUFFIX)]


def _add_dicom(found: Inputs, source: Path, modality: str | None) -> None:
    tree = read_tree(source)
    found.skipped, found.problems = tree.skipped, tree.problems
    if tree.volumes:  # such as a viewer's logo on a disc
        logos = [scan for scan in found.scans if format_of(scan.sources[0]) == "pictures"]
        found.skipped += [f"{scan.path}: it is a picture" for scan in logos]
        found.scans = [scan for scan in found.scans if scan not in logos]
    for volume in tree.volumes:
        if modality is None or volume.first.modality in (modality, "OT"):
            found.scans.append(Scan(volume.name, (volume,)))
        else:
            found.skipped.append(f"{describe(volume.first)}: the model is for {modality}")


def _in_folders(folders: Sequence[Path], channels: Sequence[str], *, nested: bool) -> list[Scan]:
    """Returns a scan for each folder. For a model of one channel, only `nested` folders with one scan count."""
    scans, keys = [], set(map(channel_key, channels))
    for scan in filter(None, (open_case_folder(folder)[0] for folder in folders)):
        if len(channels) > 1:
            cases = {split_word(name_of(path))[0] for path in scan.files if split_word(name_of(path))[1]}
            fits = bool(keys & set(map(channel_key, scan.channels))) and cases <= {scan.name}
            if fits:
                scans.append(scan)
            elif nested:
                scans += [part for part in _group(scan.files, channels) if part.sources[1:] or part.channels]
        elif nested and len(scan.sources) == 1:
            scans.append(scan)
    return scans


def _group(paths: Sequence[Path], channels: Sequence[str]) -> list[Scan]:
    named = by_named_channels(paths, channels) if len(channels) > 1 else {}
    scans = [scan for scan in named.values() if not any(map(_holds_channels, scan.files))]
    taken = {source for scan in scans for source in scan.sources}
    for path in paths:
        case, word = split_word(name := name_of(path))
        is_label = case in named and word.lower() in LABEL_WORDS
        if path not in taken and split_channel(name)[1] is None and not is_label:
            scans.append(Scan(name, (path,)))
    for case, files in by_case(paths).items():
        numbers = [split_channel(name_of(path))[1] for path in files]
        complete = numbers == [0] or (numbers == list(range(len(channels))) and format_of(files[0]) != "pictures")
        # Where one file holds all the channels, the number counts scans.
        if complete or (len(channels) > 1 and not any(map(_holds_channels, files))):
            scans.append(Scan(case, tuple(files)))
        else:
            scans += [Scan(name_of(path), (path,)) for path in files]
    return scans


def _holds_channels(path: Path) -> bool:
    try:
        return open_source(path).channels > 1
    except AutosegError:
        return False  # reported when the scan is read, so that the other scans still finish
