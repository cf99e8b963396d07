"""`autoseg cells segment`."""

import csv
import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from autoseg.cells.images import find_images, read_image
from autoseg.cells.nucleus import measure_cell, segment_cell
from autoseg.core.errors import AutosegError, several
from autoseg.core.parallel import sort_out
from autoseg.core.progress import say, warn
from autoseg.core.volume import Grid
from autoseg.datasets.scans import name_of
from autoseg.io import pictures
from autoseg.reports.overlay import View, draw_overlay
from autoseg.reports.sheets import encode_csv
from autoseg.storage.outputs import Output, save_result
from autoseg.workflows.arguments import PathLike, to_path


def segment_cells(
    images: PathLike, output: PathLike, *, pixel_size: float | None = None, preview: bool = False
) -> dict[str, dict[str, float | None]]:
    """Writes a mask of each cell's image and cells.csv, and returns the measures by image.

    `pixel_size` is in microns.
    """
    source, target = to_path(images), to_path(output)
    if pixel_size is not None and not 0 < pixel_size < math.inf:
        raise AutosegError(f"--pixel-size must be above 0 microns, not {pixel_size}.")
    paths, root = find_images(source), source if source.is_dir() else source.parent
    if source.resolve() != target.resolve() and target.resolve().is_relative_to(source.resolve()):
        paths = [path for path in paths if not path.resolve().is_relative_to(target.resolve())]
    places = {path: path.relative_to(root).with_name(f"{name_of(path)}.png") for path in paths}
    if target.suffix.lower() == ".png" and not source.is_dir():
        places, target = {source: Path(target.name)}, target.parent
    clashes = {path.resolve() for path in paths} & {(target / place).resolve() for place in places.values()}
    if clashes or target.resolve() == source.resolve():
        raise AutosegError(f"The masks in {target} would overwrite the images, or pass for them. Choose another -o.")
    sharing = Counter(places.values())

    def segment(path: Path) -> dict[str, float | None]:
        if sharing[places[path]] > 1:
            raise AutosegError(f"{path} would share the mask {places[path]} with another image. Rename one.")
        mask = segment_cell(rgb := read_image(path))
        if not mask.any():
            warn(f"{path} shows no nucleus, so its mask is empty.")
        save_result(target / places[path], pictures.encode(mask[None], ".png"))
        if preview:
            grid = Grid((*mask.shape[::-1], 1), np.eye(4))
            view = View(grid, np.moveaxis(rgb, -1, 0)[:, None], mask[None], None, True)
            save_result(target / "previews" / places[path], draw_overlay(view, (1, 2)))
        return measure_cell(mask, pixel_size or 1)

    results, failed = sort_out("Segmenting", segment, paths)
    measures = {path.relative_to(root).as_posix(): row for path, row in results.items()}
    if measures:
        unit = "micron" if pixel_size else "pixel"
        rows: list[Sequence[object]] = [(name, *row.values(), unit) for name, row in measures.items()]
        if (earlier := Output(target / "cells.csv", "")).state() == "current":  # of other images into this folder
            old = list(csv.reader(io.StringIO(earlier.path.read_text("utf-8-sig"))))[1:]
            rows[:0] = [row for row in old if not {row[0], row[0].removeprefix("'")} & measures.keys()]
        headings = ("image", *next(iter(measures.values())), "unit")
        table = save_result(earlier.path, encode_csv([headings, *rows]))
        say(f"Wrote {len(measures)} masks to {target}, and their measures to {table}.")
    if problems := list(failed.values()):
        raise several(f"{len(problems)} of {len(paths)} images have no mask:", problems, most=len(problems))
    return measures
