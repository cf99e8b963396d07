"""Between a slice's pixels and closed polygons. Points are (first axis, second axis) in pixels."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage


def fill(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The pixels whose centres an odd number of the polygons enclose."""
    # Many tools put their points on pixel centres. A nudge settles those ties alike on every machine.
    starts = np.concatenate(polygons).round(3) + 1e-5
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons]).round(3) + 1e-5
    first, stop = (np.clip(np.ceil(end(starts[:, 0], ends[:, 0])), 0, shape[0]) for end in (np.minimum, np.maximum))
    counts = (stop - first).astype(int)
    edges = np.repeat(np.arange(len(starts)), counts)
    rows = first[edges] + np.arange(len(edges)) - np.repeat(counts.cumsum() - counts, counts)
    start, along = starts[edges], ends[edges] - starts[edges]
    columns = np.clip(np.ceil(start[:, 1] + (rows - start[:, 0]) * along[:, 1] / along[:, 0]), 0, shape[1])
    crossings = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.bitwise_xor.at(crossings, (rows.astype(int), columns.astype(int)), 1)
    return np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1].astype(bool)


def trace(inside: np.ndarray) -> list[np.ndarray]:
    """One polygon for each piece, half way between the centres inside and outside.

    A hole joins the outline by a channel of no width, DICOM's keyhole, so readers that add polygons agree with
    those that subtract nested ones.
    """
    from skimage.measure import find_contours

    components, polygons = ndimage.label(inside)[0], []
    for number, box in enumerate(ndimage.find_objects(components), 1):
        loops = (loop[:-1] for loop in find_contours(np.pad(components[box] == number, 1), 0.5))
        outline, *holes = sorted((np.roll(loop, -loop[:, 0].argmin(), axis=0) for loop in loops), key=lambda p: p[0, 0])
        for hole in holes:
            above = np.flatnonzero((outline[:, 1] == hole[0, 1]) & (outline[:, 0] < hole[0, 0]))
            gate = above[outline[above, 0].argmax()]
            outline = np.concatenate([outline[: gate + 1], hole, hole[:1], outline[gate:]])
        ahead = np.roll(outline, -1, axis=0) - outline
        turns = (ahead != np.roll(ahead, 1, axis=0)).any(axis=1)
        polygons.append(outline[turns] + [side.start - 1 for side in box])
    return polygons
