"""`autoseg vessels`."""

from collections import Counter
from pathlib import Path

import numpy as np

from autoseg.angiography.segmentation import Classes, segment_vessels
from autoseg.core.errors import AutosegError, several
from autoseg.core.parallel import sort_out
from autoseg.core.progress import say, warn
from autoseg.core.units import counted
from autoseg.datasets.inputs import find_scans
from autoseg.datasets.scans import Scan, load_scan
from autoseg.images.correction import mask_of, slab_gains
from autoseg.io.formats import encode_mask, suffix_of
from autoseg.plans.preparation import Mask
from autoseg.reports.charts import chart, draw_chart
from autoseg.storage.outputs import save_result
from autoseg.workflows.arguments import PathLike, one_of, to_path
from autoseg.workflows.destinations import mask_paths


def vessels(
    scans: PathLike, masks: PathLike, *, slab_correction: bool = False, mask: str | None = None
) -> dict[str, Path]:
    """Writes a mask of each scan's bright vessels, with a plot of its histogram, and returns the masks by case."""
    source, part = to_path(scans), None if mask is None else one_of("mask", mask, Mask)
    if not source.exists():
        raise AutosegError(f"{source} does not exist. Give a scan, or a folder of scans.")
    inputs = find_scans(source, ["MR"], "MR")
    paths = dict(zip(inputs.scans, mask_paths(source, inputs.scans, to_path(masks), 1, None), strict=True))
    sharing = Counter(scan.name for scan in paths)
    for line in inputs.skipped:
        warn(f"Skipped {line}.")

    def segment(scan: Scan) -> Path:
        if sharing[scan.name] > 1:
            raise AutosegError(f"{scan.path} would share the mask {scan.name} with another scan. Rename one.")
        volume = load_scan(scan, ["MR"])
        image, spacing = volume.data[0].astype(np.float32, order="C"), volume.grid.spacing
        if np.ptp(image):
            image *= slab_gains(image)[:, None, None] if slab_correction else 1
            image *= mask_of(image, spacing, part) if part else 1
        found, classes = segment_vessels(image, spacing)
        if not found.any():
            cause = "nothing shaped like" if classes and classes.threshold else "no bright class that could be"
            warn(f"{scan.name} has {cause} vessels, so its mask is empty.")
        if classes:
            save_result(paths[scan].parent / "histograms" / f"{scan.name}.png", _plot(classes))
        return save_result(paths[scan], encode_mask(found, volume, suffix_of(paths[scan])))

    results, failed = sort_out("Finding vessels", segment, inputs.scans)
    made = {scan.name: path for scan, path in results.items()}
    say(f"Wrote {counted(len(made), 'mask')} to {next(iter(paths.values())).parent}.")
    if problems := list(failed.values()) + inputs.problems:
        raise several(f"{len(problems)} scans have no mask:", problems, most=len(problems))
    return made


def _plot(classes: Classes) -> bytes:
    least = classes.histogram[classes.histogram > 0].min()
    curves = {"histogram": classes.histogram, "fit": classes.densities.sum(axis=0)}
    curves |= dict(zip(("dark", "tissue", "bright"), classes.densities, strict=True))
    series = {name: (classes.intensities, np.log10(np.maximum(curve, least))) for name, curve in curves.items()}
    if classes.threshold is not None:
        series["threshold"] = np.full(2, classes.threshold), np.log10([least, classes.histogram.max()])
    return draw_chart(chart("The fitted histogram", "intensity without shading", "log10 of the share", series))
