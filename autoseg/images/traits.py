"""A few numbers that tell one kind of scan from another: its modality, its part of the body and its resolution."""

import numpy as np

from autoseg.core.volume import Volume
from autoseg.plans.fingerprint import ScanTraits

_SAMPLES = 48  # along each axis
_AIR_HU = -1024  # scanners pad with less outside their field of view
_BODY_LEVEL = 0.1  # of the way from a scan's darkest values to its brightest
_AXES = ("length", "depth", "width")


def scan_traits(scan: Volume) -> ScanTraits:
    """Measures a scan on a sample of its voxels. Models store these numbers, so their meaning must not change."""
    steps = [1 + size // _SAMPLES for size in scan.grid.shape]
    sample = scan.data[(slice(None), *(slice(None, None, step) for step in steps))].astype(np.float32)
    lows = np.percentile(sample.reshape(len(sample), -1), 2, axis=1)
    values, low = sample[0], max(lows[0], _AIR_HU)
    high = np.percentile(values, 99.5)
    measures = {}
    if high > low:
        body = values > low + _BODY_LEVEL * (high - low)
        measures["brightness"] = (np.median(values[body]) - low) / (high - low)
        for axis, places in enumerate(np.nonzero(body)):
            if scan.grid.shape[axis] > 1:
                first, last = np.percentile(places, (1, 99))
                measures[_AXES[axis]] = (last - first + 1) * steps[axis] * scan.grid.spacing[axis]
    if not scan.is_picture:
        spacings = [spacing for spacing, size in zip(scan.grid.spacing, scan.grid.shape, strict=True) if size > 1]
        measures |= {"finest spacing": min(spacings), "coarsest spacing": max(spacings)} if spacings else {}
    return ScanTraits(
        lows=tuple(np.round(lows.astype(float), 2).tolist()),
        measures={name: float(f"{value:.4g}") for name, value in measures.items()},
    )
