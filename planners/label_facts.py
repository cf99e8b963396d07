"""Each label's size, extent, thickness, components, frequency and side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from autoseg.core.volume import box_shape, pad_box
from autoseg.datasets.slices import Slices
from autoseg.images.components import connected_components, thickness_of
from autoseg.plans.fingerprint import LabelFacts
from autoseg.plans.labels import boxes_of

_MOSTLY = 0.85
_LEAST_CASES = 2
_STRAY = 0.005  # of an organ: a component below this is a slip of the hand
_ORGAN_SPREAD = 3  # between the volumes of nine in ten cases
_ORGAN_RANGE = 10  # an organ's volume varies by less than this factor; a tumour's by far more
_THIN_VOXELS, _LEAST_LENGTH = 12, 20  # a tube's thickness, and its length in those
_ENCLOSED = 0.6  # of a label's surface
_PLACES, _FLAT = 60, 0.55


@dataclass(frozen=True)
class LabelInCase:
    """One label in one case."""

    volume_mm3: float
    extent_mm: tuple[float, ...]
    thickness_mm: float
    components_mm3: tuple[float, ...]
    tubular: bool
    centre_x: float  # these two in widths of the scan, from its middle towards the patient's right
    spread_x: float
    estimated: bool = False  # from a few slices
    surrounding: int = 0  # the value that most of its surface touches, if one does


def measure_labels(mask: np.ndarray, spacing: Sequence[float], slices: Slices | None = None) -> dict[int, LabelInCase]:
    """Measures each label of a canonical mask, or estimates it from the `slices` that are annotated."""
    mask = slices.estimated(mask) if slices else mask
    label_stats = {}
    for value, part in boxes_of(mask).items():
        inside = mask[part] == value
        columns = inside.sum(axis=(0, 1))
        voxels = int(columns.sum())
        axes = [axis for axis in range(3) if mask.shape[axis] > 1] or [0]
        x = (part[2].start + np.arange(len(columns)) + 0.5) / mask.shape[2] - 0.5
        centre = float(np.average(x, weights=columns))
        thickness, components = thickness_of(inside, spacing, axes), connected_components(inside)[1]
        in_plane = [axis for axis in axes if axis != slices.axis] if slices else []
        label_stats[value] = LabelInCase(
            volume_mm3=voxels * prod(spacing),
            extent_mm=tuple(size * step for size, step in zip(box_shape(part), spacing, strict=True)),
            thickness_mm=thickness_of(inside, spacing, in_plane) if in_plane else thickness,
            components_mm3=tuple((components * prod(spacing)).tolist()),
            tubular=_is_tubular(inside, components, thickness / np.take(spacing, axes)),
            centre_x=centre,
            spread_x=float(np.sqrt(np.average((x - centre) ** 2, weights=columns))),
            estimated=slices is not None,
            surrounding=_surrounding(mask[pad_box(part, (1, 1, 1), mask.shape)], value),
        )
    return label_stats


def _surrounding(mask: np.ndarray, value: int) -> int:
    """Looks along the rows alone, which is a fair sample of the surface."""
    inside = mask == value
    enters, leaves = inside[..., 1:] > inside[..., :-1], inside[..., 1:] < inside[..., :-1]
    values, counts = np.unique(np.append(mask[..., :-1][enters], mask[..., 1:][leaves]), return_counts=True)
    return int(values[counts.argmax()]) if len(values) and counts.max() >= _ENCLOSED * counts.sum() else 0


def _host(value: int, cases: Sequence[Mapping[int, LabelInCase]]) -> int | None:
    """Returns the organ that a lesion lies in. A lesion's volume varies far more than an organ's."""
    cases = [case for case in cases if value in case]
    host, count = Counter(case[value].surrounding for case in cases).most_common(1)[0]
    if count <= len(cases) / 2 or not any(host in case for case in cases):  # the ignore label is in none
        return None
    own, organ = (np.percentile([c[v].volume_mm3 for c in cases if v in c], (5, 50, 95)) for v in (value, host))
    varies = own[2] >= _ORGAN_RANGE * own[0] and organ[2] < _ORGAN_RANGE * organ[0]
    return host if varies and _ORGAN_RANGE * own[1] <= organ[1] else None


def _is_tubular(inside: np.ndarray, components: np.ndarray, across: np.ndarray) -> bool:
    """Whether a label is thin, long, and no sheet. `across` is its thickness in the voxels of each axis."""
    typical = np.average(components, weights=components)
    if across.min() > _THIN_VOXELS or len(across) < 2 or typical < _LEAST_LENGTH * prod(np.maximum(across, 1)):
        return False
    if len(across) == 2:
        return True
    # Around one of its voxels, a tube spreads in one direction and a sheet in two.
    voxels, reach, flatness = np.argwhere(inside), np.maximum(2 * across, 2), []
    for centre in voxels[:: len(voxels) // _PLACES + 1]:
        box = pad_box(tuple(slice(at, at + 1) for at in centre), np.ceil(reach).astype(int).tolist(), inside.shape)
        near = (np.argwhere(inside[box]) + [side.start for side in box] - centre) / reach
        near = near[(near**2).sum(axis=1) <= 1]
        spreads = np.linalg.eigvalsh(np.cov(near.T, bias=True))
        flatness.append(spreads[1] / max(spreads[2], 1e-9))
    return bool(np.median(flatness) < _FLAT)


def summarise_labels(
    cases: Sequence[Mapping[int, LabelInCase]], excused: Mapping[int, int] | None = None
) -> tuple[LabelFacts, ...]:
    """Returns each label's facts. `excused` counts, by value, the cases that lack it and were not wholly annotated."""
    sides = _sides(cases)
    facts = []
    for value in sorted({value for case in cases for value in case}):
        found = [case[value] for case in cases if value in case]
        whole = [label for label in found if not label.estimated]
        label_stats, is_everywhere = whole or found, len(found) + (excused or {}).get(value, 0) == len(cases)
        facts.append(
            LabelFacts(
                value=value,
                cases=len(found),
                volume_mm3=float(np.median([label.volume_mm3 for label in label_stats])),
                extent_mm=tuple(np.median([label.extent_mm for label in label_stats], axis=0)),
                thickness_mm=float(np.median([label.thickness_mm for label in label_stats])),
                side=sides.get(value),
                tubular=sum(label.tubular for label in label_stats) > len(label_stats) / 2,
                one_organ=bool(whole) and is_everywhere and _is_one_organ(_true_components(whole)),
                smallest_piece_mm3=min(map(min, _true_components(found))),
                host=_host(value, cases),
            )
        )
    return tuple(facts)


def _true_components(label_stats: Sequence[LabelInCase]) -> list[list[float]]:
    """Returns the volumes of each case's components, without an organ's strays. A tumour's all count."""
    volumes = [label.volume_mm3 for label in label_stats]
    stray = _STRAY if max(volumes) < _ORGAN_RANGE * min(volumes) else 0
    least = [stray * max(label.components_mm3) for label in label_stats]
    return [
        [size for size in label.components_mm3 if size >= limit]
        for label, limit in zip(label_stats, least, strict=True)
    ]


def _is_one_organ(components: Sequence[Sequence[float]]) -> bool:
    small, large = np.percentile([sizes[0] for sizes in components], (5, 95))
    return all(len(sizes) == 1 for sizes in components) and bool(large < _ORGAN_SPREAD * small)


def _sides(cases: Sequence[Mapping[int, LabelInCase]]) -> dict[int, Literal["left", "right"]]:
    """Labels that nearly always lie to one side of the scan's middle, or of another label.

    The second test serves scans that are not centred on the body. A side found by chance costs mirroring.
    """
    values = [0, *sorted({value for case in cases for value in case})]
    places = np.full((2, len(values), len(cases)), np.nan)
    places[:, 0] = [[0], [0.03]]  # the scan's middle
    for number, value in enumerate(values[1:], 1):
        for column, case in enumerate(cases):
            if value in case:
                places[:, number, column] = case[value].centre_x, case[value].spread_x
    centres, spreads = places
    sides: dict[int, Literal["left", "right"]] = {}
    for value, centre, spread in zip(values[1:], centres[1:], spreads[1:], strict=True):
        gaps = (centres - centre) / (spreads + spread + 1e-9)  # to every other label, in every case
        shared = np.isfinite(gaps).sum(axis=1)
        left, right = (beside.sum(axis=1) / np.maximum(shared, 1) >= _MOSTLY for beside in (gaps > 0.5, gaps < -0.5))
        if (telling := (left | right) & (shared >= min(_LEAST_CASES, len(cases)))).any():
            sides[value] = "left" if left[telling.argmax()] else "right"
    return sides
