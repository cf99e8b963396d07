"""Removing stray components from a mask, and choosing by validation which to remove."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod

import numpy as np
from scipy import ndimage

from autoseg.core.volume import Box, join_boxes, pad_box
from autoseg.images.components import connected_components
from autoseg.plans.fingerprint import LabelFacts
from autoseg.plans.labels import Labels, boxes_of
from autoseg.plans.selection import ComponentFilter, sparing_lesions

# Shares of the dataset's smallest true component.
_SPECKS = (0.001, 0.01, 0.1)
_LARGEST_SPECK_MM3 = 100  # a ball of 6 mm, however large the organ
_BESIDE_LARGEST = 0.5
Removal = tuple[tuple[np.ndarray, ...], int]  # a component's voxels, and the value that takes their place


def filters_for(facts: LabelFacts, labels: Labels, *, declared: bool = False) -> list[ComponentFilter]:
    """Returns the rules that may be tried on a label, mildest first. A vessel has none: its loose ends are true.

    `declared` says that dataset.json calls it a single organ.
    """
    if facts.tubular:
        return []
    smallest = facts.smallest_piece_mm3
    limits = [(min(share * smallest, _LARGEST_SPECK_MM3), False) for share in _SPECKS]
    limits += [(_BESIDE_LARGEST * smallest, True)] if facts.one_organ else []
    rules = (
        ComponentFilter(value=facts.value, below_mm3=volume, keep_largest=keep, declared=declared)
        for volume, keep in limits
    )
    return list(sparing_lesions(rules, labels))


def removals(
    mask: np.ndarray, box: Box | None, spacing: Sequence[float], rules: Sequence[ComponentFilter]
) -> Iterator[list[Removal]]:
    """Yields for each of one label's rules the components that it removes. `box` holds the label, if the mask has it.

    A component takes the commonest value around it, so a false lesion in an organ leaves no hole.
    """
    box = pad_box(box or (slice(0, 0),) * 3, (1, 1, 1), mask.shape)
    numbers, counts = connected_components(mask[box] == rules[0].value)
    boxes = ndimage.find_objects(numbers)

    @cache
    def component(index: int) -> Removal:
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
    """Changes a canonical mask in place, and returns it."""
    boxes = boxes_of(mask) if rules else {}
    for rule in rules:
        for voxels, value in next(removals(mask, boxes.get(rule.value), spacing, [rule])):
            mask[voxels] = value
            if value in boxes:
                boxes[value] = join_boxes([boxes[value], boxes[rule.value]])
    return mask
