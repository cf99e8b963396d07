"""Which files make up a scan."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoseg.errors import AutosegError
from autoseg.images.formats import KNOWN_FORMATS, is_nifti, list_images, read_scan, stem_of
from autoseg.images.volume import Volume


@dataclass(frozen=True)
class Scan:
    name: str
    files: tuple[Path, ...]


def name_of(path: Path) -> str:
    # macOS stores an accent apart from its letter, and other systems together. Some archives mangle it.
    return unicodedata.normalize("NFC", stem_of(path).encode(errors="surrogateescape").decode(errors="replace"))


def split_channel(name: str) -> tuple[str, int | None]:
    """`case_0001` is channel 1 of `case`."""
    match = re.fullmatch(r"(.+)_([0-9]{4})", name)
    return (match[1], int(match[2])) if match else (name, None)


def by_name(paths: Iterable[Path]) -> dict[str, list[Path]]:
    named = defaultdict(list)
    for path in paths:
        named[name_of(path)].append(path)
    return dict(named)


def by_case(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """The files that have a channel suffix, under the name before it."""
    cases = defaultdict(list)
    for path in sorted(paths, key=name_of):
        case, channel = split_channel(name_of(path))
        if channel is not None:
            cases[case].append(path)
    return dict(cases)


def find_scans(source: Path, channels: int) -> list[Scan]:
    """The scans in a file or folder, for a model of that many channels."""
    if not source.exists():
        raise AutosegError(f"{source} does not exist. Give a scan, or a folder of scans.")
    if not source.is_dir():
        siblings = by_case(list_images(source.parent)).values() if channels > 1 else []
        paths = next((files for files in siblings if source in files), [source])
        return [scan for scan in _group(paths, channels) if source in scan.files]
    if not (paths := list_images(source)):
        raise AutosegError(f"{source} holds no scans: {KNOWN_FORMATS}, and does not look in subfolders.")
    return _group(paths, channels)


def _group(paths: Sequence[Path], channels: int) -> list[Scan]:
    scans = [Scan(name_of(path), (path,)) for path in paths if split_channel(name_of(path))[1] is None]
    for case, files in by_case(paths).items():
        numbers = [split_channel(name_of(path))[1] for path in files]
        complete = numbers == [0] or (numbers == list(range(channels)) and is_nifti(files[0]))
        # Where one file holds all the channels, the number counts scans.
        if complete or (channels > 1 and not any(map(_holds_channels, files))):
            scans.append(Scan(case, tuple(files)))
        else:
            scans += [Scan(name_of(path), (path,)) for path in files]
    return sorted(scans, key=lambda scan: scan.name)


def _holds_channels(path: Path) -> bool:
    try:
        return len(read_scan([path]).data) > 1
    except AutosegError:
        return False  # reported when the scan is read, so that the other scans still finish


def load_scan(scan: Scan, channels: Sequence[str] | None) -> Volume:
    """The scan with exactly these channels, or with whatever it has where they are not known yet."""
    numbered = [split_channel(name_of(path)) for path in scan.files]
    numbers = [number for case, number in numbered if case == scan.name and number is not None]
    if len(set(numbers)) < len(numbers):
        raise AutosegError(f"{scan.name} has two files for one channel: {_names(scan)}. Remove one.")
    if numbers and (gaps := sorted(set(range(max(numbers))) - set(numbers))):
        raise _missing(scan, gaps[0], channels or ())
    volume = read_scan(scan.files)
    found = len(volume.data)
    if channels is None or found == len(channels):
        return volume
    in_colour = len(channels) == 3 and (not numbers or channels[0].lower() in ("r", "red", "rgb", "rgb_to_0_1"))
    if volume.is_picture and found == 1 and in_colour:
        return replace(volume, data=np.repeat(volume.data, 3, axis=0))
    if found < len(channels):
        raise _missing(scan, found, channels)
    raise AutosegError(
        f"{scan.name} has {found} channels ({_names(scan)}), but only {', '.join(channels)} is expected. "
        f"Remove channel {len(channels):04d} and any after it."
    )


def _missing(scan: Scan, number: int, channels: Sequence[str]) -> AutosegError:
    name = f" ({channels[number]})" if number < len(channels) else ""
    return AutosegError(
        f"{scan.name} lacks channel {number:04d}{name}: found only {_names(scan)}. "
        f"Add it as {scan.name}_{number:04d}, or give all channels in one file."
    )


def _names(scan: Scan) -> str:
    return ", ".join(path.name for path in scan.files)
