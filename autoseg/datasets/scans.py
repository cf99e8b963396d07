"""Which files make up a scan."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.volume import Grid, Volume
from autoseg.datasets.channels import (
    LABEL_WORDS,
    SEQUENCES,
    channel_key,
    looks_like_mask,
    modality_of,
    split_word,
)
from autoseg.io.dicom.series import Series
from autoseg.io.formats import Source, files_of, path_of, read_scan, stem_of


@dataclass(frozen=True)
class Scan:
    name: str
    sources: tuple[Source, ...]
    channels: tuple[str, ...] = ()  # what the sources' names call them, if they do

    @property
    def path(self) -> Path:
        return path_of(self.sources[0])

    @property
    def files(self) -> list[Path]:
        return [file for source in self.sources for file in files_of(source)]

    @property
    def origin(self) -> tuple[str, str] | None:
        """The folder and the description of a DICOM series, whose name is only a UID."""
        source = self.sources[0]
        return (str(source.first.path.parent), source.first.description) if isinstance(source, Series) else None


def name_of(path: Path) -> str:
    # macOS stores an accent apart from its letter, and other systems together. Some archives mangle it.
    return unicodedata.normalize("NFC", stem_of(path).encode(errors="surrogateescape").decode(errors="replace"))


def split_channel(name: str) -> tuple[str, int | None]:
    """`case_0001` is channel 1 of `case`."""
    match = re.fullmatch(r"(.+)_([0-9]{4})", name)
    return (match[1], int(match[2])) if match else (name, None)


def by_name(paths: Iterable[Path], key: Callable[[Path], str] = name_of) -> dict[str, list[Path]]:
    return {name: list(files) for name, files in groupby(sorted(paths, key=key), key)}


def by_case(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Returns the files that have a channel suffix, in its order, under the name before it."""
    numbered = sorted((path for path in paths if split_channel(name_of(path))[1] is not None), key=name_of)
    return by_name(numbered, lambda path: split_channel(name_of(path))[0])


def by_named_channels(paths: Iterable[Path], channels: Collection[str]) -> dict[str, Scan]:
    """Files side by side whose names end in one of these channels or a known one, with the others of their case."""
    cases, keys = defaultdict[str, list[tuple[str, Path]]](list), set(map(channel_key, channels))
    for path in paths:
        case, word = split_word(name_of(path))
        if word and not word.isdecimal() and word.lower() not in LABEL_WORDS:
            cases[case].append((word, path))
    return {
        case: named_scan(case, files)
        for case, files in cases.items()
        if any(channel_key(word) in keys or modality_of(word) for word, _ in files)
    }


def named_scan(case: str, files: Sequence[tuple[str, Path]], *, ordered: bool = False) -> Scan:
    """Returns a scan of (role, file) pairs, sorted by role unless they are `ordered`. A lone file needs no name."""
    words, paths = zip(*(files if ordered else sorted(files, key=lambda file: channel_key(file[0]))), strict=True)
    unnamed = all(word.isdecimal() for word in words) or (len(words) == 1 and not modality_of(words[0]))
    return Scan(case, paths, () if unnamed else words)


def pick_channels(scans: Sequence[Scan], wanted: Sequence[str] | None, *, chosen: bool = False) -> list[Scan]:
    """Returns the scans with only their files of the `wanted` channels, or else without those named like masks.

    Unless the user has `chosen` the channels, a sequence that one case alone has stays, and is refused as an extra.
    """
    holders = Counter(channel_key(role) for scan in scans for role in scan.channels)
    lone = {key for key, count in holders.items() if count == 1 < len(scans) and modality_of(key) and not chosen}
    return [_with_channels(scan, wanted or (), lone) for scan in scans]


def _with_channels(scan: Scan, wanted: Sequence[str], lone: Collection[str]) -> Scan:
    files = [(role, path_of(source)) for role, source in zip(scan.channels, scan.sources, strict=False)]
    if len(files) < 2 or isinstance(scan.sources[0], Series):
        return scan
    keys = set(map(channel_key, wanted))
    # Beside a file that is named otherwise, `p1_t1` keeps its case in its role.
    for case in {split_word(role)[0] for role, _ in files} if not keys <= {channel_key(r) for r, _ in files} else ():
        bare = [(role.removeprefix(case).lstrip("_-") if split_word(role)[0] == case else role, p) for role, p in files]
        files = bare if keys <= {channel_key(role) for role, _ in bare} else files
    if keys and keys <= {channel_key(role) for role, _ in files}:
        kept = [(role, path) for role, path in files if channel_key(role) in {*keys, *lone}]
    else:
        kept = [(role, path) for role, path in files if channel_key(role) in keys or not looks_like_mask(role)]
    return named_scan(scan.name, kept or files, ordered=True)


def by_position(scan: Scan, channels: Sequence[str]) -> Scan:
    """Drops the files' names where the user has listed a file for each channel, and none is named after one."""
    is_named = set(map(channel_key, scan.channels)) & set(map(channel_key, channels))
    return scan if is_named or len(scan.sources) != len(channels) else replace(scan, channels=())


def in_channel_order(scan: Scan, channels: Sequence[str] | None) -> list[Source]:
    """Returns the scan's sources in the order of those channels, if their names tell it."""
    if not (scan.channels and channels):
        return list(scan.sources)
    given, wanted = list(map(channel_key, scan.channels)), list(map(channel_key, channels))
    if len(given) == len(wanted) == 1 and not {*given, *wanted} <= set(SEQUENCES):
        return list(scan.sources)
    if len(set(wanted)) < len(wanted):
        raise AutosegError(
            f"{scan.name} names its channels ({', '.join(scan.channels)}), which cannot be matched to "
            f"{', '.join(channels)}. Number them {scan.name}_0000, {scan.name}_0001, ..."
        )
    if missing := [name for name, key in zip(channels, wanted, strict=True) if key not in given]:
        raise AutosegError(
            f"{scan.name} lacks the channel {', '.join(missing)}: found only {_names(scan)}. "
            f"Add it as {scan.name}_{missing[0]}, or pick the channels' files with --images."
        )
    if extra := [name for name, key in zip(scan.channels, given, strict=True) if key not in wanted]:
        raise AutosegError(
            f"{scan.name} has the extra channel {', '.join(extra)}: only {', '.join(channels)} is expected. "
            "Remove it, or pick the channels' files with --images."
        )
    return [scan.sources[given.index(key)] for key in wanted]


def load_scan(scan: Scan, channels: Sequence[str] | None, admit: Callable[[Grid, Path], None] | None = None) -> Volume:
    """The scan with exactly these channels, or with whatever it has where they are not known yet."""
    numbered = [split_channel(name_of(path_of(source))) for source in scan.sources]
    numbers = [number for case, number in numbered if case == scan.name and number is not None]
    if len(set(numbers)) < len(numbers) or len(set(map(channel_key, scan.channels))) < len(scan.channels):
        raise AutosegError(f"{scan.name} has two files for one channel: {_names(scan)}. Remove one.")
    if numbers and (gaps := sorted(set(range(max(numbers))) - set(numbers))):
        raise _missing(scan, gaps[0], channels or ())
    volume = read_scan(in_channel_order(scan, channels), admit)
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
    return ", ".join(path_of(source).name for source in scan.sources)
