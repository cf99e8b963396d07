"""The background that a small lesion could be taken for, such as the vessels around an aneurysm.

It is a tiny part of a scan, so patches that lie anywhere would seldom teach the network to tell the two apart.
"""

import numpy as np

_QUARTILE = 25  # a look-alike stands out further than this percentage of the labelled voxels
_OTHERS = 0.25  # voxels from anywhere, for each look-alike, so that no tissue stays unseen


def look_alikes(image: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Returns the labelled voxels, those that stand out likewise in each of the image's channels, and a few more."""
    if not labelled.any():
        return np.ones_like(labelled)
    alike = ~labelled
    for channel in image:
        values = channel[labelled]
        sign = 1 if np.median(values) >= channel.mean() else -1
        alike &= sign * channel >= np.percentile(sign * values, _QUARTILE)
    count = max(int(_OTHERS * alike.sum()), int(labelled.sum()))
    alike.flat[np.random.default_rng(0).integers(alike.size, size=count)] = True
    return alike | labelled
