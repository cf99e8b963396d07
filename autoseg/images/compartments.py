"""The extra channel that tells a network of compartments on which side of their level a voxel lies."""

import numpy as np

from autoseg.core.volume import Volume
from autoseg.images.correction import peak_level
from autoseg.plans.configuration import Level


def sides(scan: Volume, level: Level) -> np.ndarray:
    """Returns -1 below the level and 1 above it, on the scan's canonical grid."""
    depth, share = scan.grid.shape[0], peak_level(scan.data[0]) if level == "auto" else level
    column = np.where(np.arange(depth) + 0.5 < share * depth, -1, 1).astype(np.int8)
    return np.broadcast_to(column[:, None, None], scan.grid.shape)
