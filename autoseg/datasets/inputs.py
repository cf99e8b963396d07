"""The scans in what a user gives to `predict`: a file, a folder of scans or of cases, or a tree of DICOM."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few, several
from autoseg.core.progress import warn
from autoseg.datasets.cases import Patterns
from autoseg.datasets.channels import LABEL_WORDS, channel_key, modality_of, split_word
from autoseg.datasets.exports import with_partners
from autoseg.datasets.folders import folders_in, open_case_folder
from autoseg.datasets.layouts import match_layout, unused_files
from autoseg.datasets.manifest import is_manifest
from autoseg.datasets.scans import Scan, by_case, by_named_channels, by_position, name_of, pick_channels, split_channel
from autoseg.io.dicom.series import Series
from autoseg.io.dicom.tree import describe, is_dicom, read_tree
from autoseg.io.formats import (
    KNOWN_FORMATS,
    SEGMENTS_SUFFIX,
    format_of,
    list_images,
    open_source,
    passed_over,
    path_of,
    suffix_of,
)

_MOST_CHANNELS = 8  # beyond that, numbers count slices or time points
_UNCLEAR = "it is not one case's scan. Give it with -i by itself, or pick its file with --images"


@dataclass
class Inputs:
    scans: list[Scan]
    skipped: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # files that cannot even be told apart


def find_scans(
    source: Path,
    channels: Sequence[str],
    modality: str | None = None,
    *,
    pictures: bool = False,
    images: str | Sequence[str] | None = None,
    planned: Sequence[str] = (),
) -> Inputs:
    """Returns the scans for a model of these channels. Of DICOM it takes the volumes of `modality`, or all.

    `images` are patterns that pick the channels in a case's folder. Those of the plan serve where they pick any.
    """
    if source.suffix.lower() == ".img" and source.with_suffix(".hdr").is_file():
        source = source.with_suffix(".hdr")
    if not (source.is_dir() or is_manifest(source) or (format_of(source) == "dicom" and is_dicom(source))):
        scans = _group(_files(source.parent), channels) if len(channels) > 1 else []
        scans = [scan for scan in scans if source in scan.sources] or _group([source], channels)
        return Inputs(pick_channels(scans, channels))
    patterns = (images,) if isinstance(images, str) else tuple(images or ())
    found = _in_dataset(source, channels, patterns or tuple(planned))
    found = found or _picked(source, channels, patterns or tuple(planned), are_scans=bool(patterns))
    if patterns and not found:
        raise AutosegError(f"--images {' '.join(patterns)} picks no file in {source} or its cases' folders.")
    found = found or (_in_dataset(source, channels, ()) if planned else None)
    found = found or _labelled_case(source, channels) or _in_tree(source, channels, modality, pictures=pictures)
    if not found.scans and not found.problems:
        deeper = _in_dataset(source, channels, (), needs_labels=False)
        found = deeper if deeper and deeper.scans else found
    if not found.scans:
        if found.skipped or found.problems:
            raise several(f"{source} holds no scan that the model can take:", found.problems + found.skipped)
        raise AutosegError(f"{source} holds no scans: {KNOWN_FORMATS}. Only DICOM may lie at any depth.")
    found.scans.sort(key=lambda scan: scan.name)
    return found


def _in_dataset(
    source: Path, channels: Sequence[str], images: tuple[str, ...], *, needs_labels: bool = True
) -> Inputs | None:
    """Returns the scans of a dataset in any layout, unless the folder holds other scans too."""
    if source.is_file() and not is_manifest(source):
        return None
    dataset = match_layout(source, Patterns(images), channels, dicom=False, needs_labels=needs_labels)
    if is_manifest(source):
        return Inputs(dataset.scans, [], dataset.problems)
    if not dataset.scans:
        return None
    unused = unused_files(dataset)
    has_pictures = format_of(dataset.scans[0].sources[0]) == "pictures"
    loose = (path for path in unused if suffix_of(path) and (has_pictures or format_of(path) != "pictures"))
    if not images and (
        any(path.parent == source and not name_of(path).endswith("_4d") for path in loose) or any(map(is_dicom, unused))
    ):
        return None
    unclear = [scan for scan in dataset.scans if len(channels) == 1 < len(scan.channels)]
    skipped = [f"{scan.path.parent}: {_UNCLEAR}" for scan in unclear] + _passed_over(unused)
    return Inputs([scan for scan in dataset.scans if scan not in unclear], skipped)


def _labelled_case(folder: Path, channels: Sequence[str]) -> Inputs | None:
    """Returns the case whose own folder this is, if it has labels and one scan with a name such as `imaging`."""
    scan, labels = open_case_folder(folder.resolve()) if folder.is_dir() else (None, [])
    if not (scan and labels) or len((scan := pick_channels([scan], None)[0]).sources) > 1 or channels[1:]:
        return None
    stem = name_of(scan.path)
    if path_of(labels[0]).name.startswith(stem) or (any(map(str.isdigit, stem)) and not modality_of(stem)):
        scan = replace(scan, name=stem)  # the file names the case
    unused = passed_over(folder.resolve(), {*scan.files, *map(path_of, labels)})
    return None if any(map(is_dicom, unused)) else Inputs([scan], _passed_over(unused))


def _picked(folder: Path, channels: Sequence[str], images: tuple[str, ...], *, are_scans: bool) -> Inputs | None:
    """Returns the case whose own folder this is. If `are_scans`, more files than one model takes are each a scan."""
    if not (images and folder.is_dir() and (scan := open_case_folder(folder.resolve(), Patterns(images))[0])):
        return None
    skipped = _passed_over(passed_over(folder.resolve(), {*scan.files}))
    if len(scan.sources) == len(channels):
        return Inputs([by_position(scan, channels)], skipped)
    return Inputs(_group(list(map(path_of, scan.sources)), channels), skipped) if are_scans else None


def _in_tree(source: Path, channels: Sequence[str], modality: str | None, *, pictures: bool) -> Inputs:
    """Returns the scans in a folder, those in its cases' folders, and the DICOM series at any depth."""
    found, paths, folders = Inputs([]), [], folders_in(source)
    if source.is_dir():
        numbered = [folder for files in by_case(folders).values() for folder in files] if len(channels) > 1 else []
        paths = _files(source)
        found.scans = _in_folders([source.resolve()], channels, nested=False) or _group(paths + numbered, channels)
    if not pictures and (len(channels) == 1 or not found.scans):
        _add_dicom(found, source, channels, modality)
    if source.is_dir():
        nested = _in_folders(folders, channels, nested=True) if not paths and not found.scans else []
        found.scans = pick_channels(found.scans + nested, channels)
        used = {file for scan in found.scans if not isinstance(scan.sources[0], Series) for file in scan.files}
        taken = {file.parent for file in used}
        left = [folder for folder in folders if folder not in taken and _files(folder)]
        found.skipped += [f"{folder}: {_UNCLEAR if not paths else 'give it with -i by itself'}" for folder in left]
        used |= {source / file.name for file in used if file.parent == source.resolve()}
        unused = passed_over(source, used, dicom=pictures or (len(channels) > 1 and bool(used)))
        found.skipped += _passed_over([path for path in unused if path.parent not in left])
    return found


def _passed_over(paths: Sequence[Path]) -> list[str]:
    """Says why files that look like scans get no mask, in a line for each cause."""
    causes = defaultdict(list)
    for path in paths:
        is_read = suffix_of(path) or is_dicom(path)
        cause = "it is a picture" if format_of(path) == "pictures" else "not among a case's channels"
        causes[cause if is_read else f"it is in another format: {KNOWN_FORMATS}"].append(str(path))
    return [f"{first_few(names)}: {cause}" for cause, names in causes.items()]


def _files(folder: Path) -> list[Path]:
    paths = list_images(folder, dicom=False)
    return [path for path in paths if not path.name.lower().endswith(SEGMENTS_SUFFIX)]


def _add_dicom(found: Inputs, source: Path, channels: Sequence[str], modality: str | None) -> None:
    tree = read_tree(source)
    found.skipped, found.problems = tree.skipped, tree.problems
    if tree.volumes:  # such as a viewer's logo on a disc
        logos = [scan for scan in found.scans if format_of(scan.sources[0]) == "pictures"]
        found.scans = [scan for scan in found.scans if scan not in logos]
    by_frame = defaultdict(list)
    for volume in tree.volumes:
        by_frame[volume.first.frame_of_reference].append(volume)
    for volume in tree.volumes:
        in_frame = by_frame[volume.first.frame_of_reference]
        scan = with_partners(volume, in_frame, channels)
        if scan.sources[1:] and scan.sources[0] is not volume:
            continue  # it is a channel of another volume's scan
        if modality in (None, modality_of(volume.first.modality)) or volume.first.modality == "OT":
            found.scans.append(scan)
            for note in volume.notes:
                warn(note)
        else:
            found.skipped.append(f"{describe(volume.first)}: the model is for {modality}")


def _in_folders(folders: Sequence[Path], channels: Sequence[str], *, nested: bool) -> list[Scan]:
    """Returns a scan for each folder. For a model of one channel, only `nested` folders with one scan count."""
    scans, keys = [], set(map(channel_key, channels))
    for scan in filter(None, (open_case_folder(folder)[0] for folder in folders)):
        if len(channels) > 1:
            cases = {split_word(name_of(path))[0] for path in scan.files if split_word(name_of(path))[1]}
            fits = bool(keys & set(map(channel_key, scan.channels))) and cases <= {scan.name}
            if fits or keys <= {channel_key(name_of(path)) for path in scan.files}:
                scans.append(scan)
            elif nested:
                scans += [part for part in _group(scan.files, channels) if part.sources[1:] or part.channels]
        elif nested and len(pick_channels([scan], channels)[0].sources) == 1:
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
    numbered = by_case(paths)
    sizes = Counter(map(len, numbered.values()))
    for case, files in numbered.items():
        numbers = [split_channel(name_of(path))[1] for path in files]
        complete = numbers == [0] or (numbers == list(range(len(channels))) and format_of(files[0]) != "pictures")
        # Where one file holds all the channels, the number counts scans.
        are_channels = len(channels) > 1 or _numbers_are_channels(files, sizes)
        if complete or (are_channels and not any(map(_holds_channels, files))):
            scans.append(Scan(case, tuple(files)))
        else:
            scans += [Scan(name_of(path), (path,)) for path in files]
    return scans


def _numbers_are_channels(files: Sequence[Path], sizes: Counter[int]) -> bool:
    """Whether `p_0000` and `p_0001` are two channels and not two scans: most cases have the same few from 0."""
    alike = sizes[len(files)]
    most = _MOST_CHANNELS if alike > 1 else 0 if format_of(files[0]) == "pictures" else _MOST_CHANNELS // 2
    from_zero = [split_channel(name_of(path))[1] for path in files] == list(range(len(files)))
    return from_zero and len(files) <= most and 2 * alike >= sizes.total()


def _holds_channels(path: Path) -> bool:
    try:
        return open_source(path).channels > 1
    except AutosegError:
        return False  # reported when the scan is read, so that the other scans still finish
