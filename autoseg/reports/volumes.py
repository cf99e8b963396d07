"""volumes.csv: what each mask in a folder holds, and how sure the model was of it."""

from collections import Counter
from pathlib import Path

import numpy as np
from filelock import FileLock

from autoseg.core.volume import Volume
from autoseg.plans.labels import Labels
from autoseg.reports.sheets import encode_csv
from autoseg.storage.outputs import Measures, measures_in, save_result


def measure_mask(case: str, mask: np.ndarray, scan: Volume, labels: Labels, confidence: float) -> Measures:
    counts: Counter[int] = Counter()
    for plane in mask:
        values, voxels = np.unique(plane[plane > 0], return_counts=True)
        counts.update(dict(zip(values.tolist(), voxels.tolist(), strict=True)))
    unit, size = ("pixels", 1.0) if scan.is_picture else ("ml", scan.grid.voxel_ml)
    amounts = {f"{name} ({unit})": size * sum(counts[v] for v in values) for name, values in labels.targets.items()}
    return Measures(case=case, amounts=amounts, confidence=round(confidence, 4))


def write_volumes(folder: Path) -> Path | None:
    """Writes the table, the least confident first. Shards take turns, so the last one's table has every mask."""
    if not (folder / ".autoseg").is_dir():
        return None
    with FileLock(folder / ".autoseg" / ".volumes"):
        measured = sorted(measures_in(folder).items(), key=lambda item: item[1].confidence)
        columns = list(dict.fromkeys(name for _, measures in measured for name in measures.amounts))
        rows = [
            (measures.case, mask, measures.confidence, *map(measures.amounts.get, columns))
            for mask, measures in measured
        ]
        return save_result(folder / "volumes.csv", encode_csv([("case", "mask", "confidence", *columns), *rows]))
