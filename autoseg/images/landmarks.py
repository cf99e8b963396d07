"""Digests of a few short runs of a scan's voxels, by which a crop of it is known again.

The runs are chosen by their own hash and not by their place, so a crop chooses all those of the whole that it holds.
Models store them, so the choice must not change.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import combinations

import numpy as np

_COUNT = 128  # a crop to a thirtieth of the scan holds about four
_RUN = 16  # voxels
_LEAST_VALUES = 8  # different ones in a run: any two scans may share a plainer one
_CANDIDATES = 32 * _COUNT
_CHUNK = 2**16  # voxels, which stay in the processor's cache
_LEAST_SHARED, _MOST_CROPS = 4, 64  # landmarks that join two cases, and cases that may hold one
_ODD = np.uint32(0x9E3779B1)


def landmarks_of(channel: np.ndarray) -> str:
    """Returns the digests of the runs along the last axis that have the lowest hashes, with spaces between."""
    width = channel.shape[-1]
    if width < _RUN:
        return ""
    rows, step = channel.reshape(-1, width), max(_CHUNK // width, 1)
    limit = min(_CANDIDATES * 2**32 // channel.size, 2**32 - 1)
    found: dict[int, np.ndarray] = {}
    for start in range(0, len(rows), step):
        voxels = np.ascontiguousarray(rows[start : start + step], np.float32).ravel()
        hashes = _rolling_hashes(voxels)
        places = np.flatnonzero(hashes <= limit)
        places = places[places % width <= width - _RUN]
        lowest, firsts = np.unique(hashes[places], return_index=True)
        found.update(zip(lowest.tolist(), voxels[places[firsts, None] + np.arange(_RUN)], strict=True))
    runs = np.array([found[key] for key in sorted(found)]).reshape(-1, _RUN)
    varied = runs[np.count_nonzero(np.diff(np.sort(runs)), axis=1) + 1 >= _LEAST_VALUES]
    return " ".join(f"{zlib.crc32(run):08x}" for run in varied[:_COUNT])


def _rolling_hashes(voxels: np.ndarray) -> np.ndarray:
    """Returns a hash of the run that starts at each voxel, by doubling its length."""
    bits = voxels.view(np.uint32)
    hashes = (bits ^ (bits >> 15)) + _ODD
    for length in (1, 2, 4, 8):
        longer = hashes[:-length] * (_ODD + 2 * length)
        hashes = np.add(longer, hashes[length:], out=longer)
    return hashes


def overlapping(landmarks: Mapping[str, str]) -> list[tuple[str, str]]:
    """Returns the pairs of scans that are cut from one scan.

    What most of a dataset shares is a template, such as a caption or a phantom's noise, and it counts against a pair.
    """
    holders: dict[str, list[str]] = defaultdict(list)
    for name, marks in landmarks.items():
        for mark in set(marks.split()):
            holders[mark].append(name)
    template = {mark for mark, names in holders.items() if len(names) > max(2, min(len(landmarks) / 2, _MOST_CROPS))}
    shared = Counter(pair for mark, names in holders.items() if mark not in template for pair in combinations(names, 2))
    return [
        (first, second)
        for (first, second), count in shared.items()
        if count >= _LEAST_SHARED + len(template.intersection(landmarks[first].split(), landmarks[second].split()))
    ]
