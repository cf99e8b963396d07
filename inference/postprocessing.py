"""Removing stray components from a mask, and choosing by validation which to remove."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
from scipy import ndimage

from autoseg.core.volume import bounding_box, pad_box
from autoseg.images.components import connected_components
from autoseg.plans.fingerprint import LabelFacts
from autoseg.plans.selection import ComponentFilter

# Shares of the dataset's smallest true component. What could be a second tumour stays, whatever Dice would gain.
_SPECKS = (0.001, 0.01, 0.1)
_LARGEST_SPECK_MM3 = 100  # a ball of 6 mm, however large the dataset's tumours
_BESIDE_LARGEST = 0.5


def filters_for(facts: LabelFacts) -> list[ComponentFilter]:
    """The rules that may be tried on a label, mildest first. A vessel has none: its loose components are true."""
    if facts.tubular:
        return []
    specks = sorted({min(share * facts.smallest_piece_mm3, _LARGEST_SPECK_MM3) for share in _SPECKS})
    rules = [ComponentFilter(value=facts.value, below_mm3=volume, keep_largest=False) for volume in specks]
    if facts.one_organ:
        rules.append(rules[0].replace(below_mm3=_BESIDE_LARGEST * facts.smallest_piece_mm3, keep_largest=True))
    return rules


def removals(
    mask: np.ndarray, spacing: Sequence[float], rules: Sequence[ComponentFilter]
) -> Iterator[list[tuple[tuple[np.ndarray, ...], int]]]:
    """Yields for each of one label's rules the components that it removes: their voxels, and their new value.

    That is the commonest value around the component, so a false lesion in an organ leaves no hole.
    """
    box = pad_box(bounding_box(inside := mask == rules[0].value), (1, 1, 1), mask.shape)
    numbers, counts = connected_components(inside[box])
    boxes = ndimage.find_objects(numbers)

    def component(index: int) -> tuple[tuple[np.ndarray, ...], int]:
        near = pad_box(boxes[index], (1, 1, 1), numbers.shape)
        part = numbers[near] == index + 1
        values, times = np.unique(mask[box][near][ndimage.maximum_filter(part, 3) & ~part], return_counts=True)
        voxels = tuple(axis + a.start + b.start for axis, a, b in zip(np.nonzero(part), box, near, strict=True))
        return voxels, int(values[times.argmax()]) if len(values) else 0

    for rule in rules:
        small = counts * prod(spacing) < rule.below_mm3
        if rule.keep_largest and len(counts):
            small[counts.argmax()] = False
        yield [component(index) for index in np.flatnonzero(small).tolist()]


def postprocess(mask: np.ndarray, spacing: Sequence[float], rules: Sequence[ComponentFilter]) -> np.ndarray:
    """Changes a canonical mask in place."""
    for rule in rules:
        for voxels, value in next(removals(mask, spacing, [rule])):
            mask[voxels] = value
    return mask
