"""Telling Hounsfield units from a CT's stored values."""

import numpy as np


def lacks_intercept(values: np.ndarray) -> bool:
    """Whether a CT has its water near 1000 and nothing where air and fat belong.

    The padding around its field of view may still be negative, so the lowest value proves nothing.
    """
    sparse = values[tuple(slice(None, None, 1 + size // 64) for size in values.shape)]
    if not (inside := sparse[sparse > max(sparse.min(), -1100)]).size:
        return False
    air, bone, water = (
        np.mean((low <= inside) & (inside < high)) for low, high in ((-1100, -200), (450, 750), (850, 1150))
    )
    return bool(air < 0.02 and water > max(0.1, 3 * bone))
