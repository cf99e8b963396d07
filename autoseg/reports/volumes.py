"""volumes.csv: what each mask in a folder holds, and how sure the model was of it."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from autoseg.core.errors import first_few
from autoseg.core.progress import warn
from autoseg.core.volume import Volume
from autoseg.plans.labels import Labels
from autoseg.reports.sheets import encode_csv
from autoseg.storage.outputs import Measures, Output, measures_in, save_result


def measure_mask(case: str, mask: np.ndarray, scan: Volume, labels: Labels, confidence: float | None) -> Measures:
    counts: Counter[int] = Counter()
    for plane in mask:
        values, voxels = np.unique(plane[plane > 0], return_counts=True)
        counts.update(dict(zip(values.tolist(), voxels.tolist(), strict=True)))
    unit, size = ("pixels", 1.0) if scan.is_picture else ("ml", scan.grid.voxel_ml)
    amounts = {f"{name} ({unit})": size * sum(counts[v] for v in values) for name, values in labels.targets.items()}
    return Measures(case=case, amounts=amounts, confidence=confidence and round(confidence, 4))


def write_volumes(folder: Path) -> Path | None:
    """Writes the table, the least confident first. Shards take turns, so the last one's table has every mask."""
    if not (folder / ".autoseg").is_dir():
        return None
    with FileLock(folder / ".autoseg" / ".volumes"):
        measured = sorted(measures_in(folder).items(), key=lambda item: item[1].confidence or 0)
        columns = list(dict.fromkeys(name for _, measures in measured for name in measures.amounts))
        dicom = ("folder", "series") if any(measures.series for _, measures in measured) else ()
        rows: list[Sequence[object]] = [("case", "mask", "confidence", *columns, *dicom, "warning")]
        for mask, measures in measured:
            amounts, series = map(measures.amounts.get, columns), measures.series or [""] * len(dicom)
            rows.append((measures.case, mask, measures.confidence, *amounts, *series, measures.warning))
        return save_result(folder / "volumes.csv", encode_csv(rows))


def warn_of_masks(folder: Path, names: Collection[str], model: str) -> None:
    """Warns of those masks that are unlike the model's training cases, and of any that another model made."""
    others = []
    for name, measures in measures_in(folder).items():
        if (source := Output(folder / name, "").made_from()) and source.model != model:
            others.append(name)
        elif name in names and measures.warning:
            warn(f"{measures.case} is unlike the model's training cases, so check its mask: {measures.warning}.")
    if others:
        warn(f"{folder} and its table also hold masks of another model, or of other options: {first_few(others)}.")
