"""Scoring a fold's left-out cases on their own grids, exactly as `predict` and `evaluate` would."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from autoseg.datasets.layouts import Case
from autoseg.datasets.scans import load_scan
from autoseg.evaluation.overlap import Evaluation, count_pairs, evaluate_counts, merge_values
from autoseg.images.formats import encode_mask, mask_suffix, read_mask
from autoseg.images.placement import place
from autoseg.images.preprocessing import preprocess
from autoseg.images.volume import Volume
from autoseg.inference.predictor import Predictor
from autoseg.plans.model import Model
from autoseg.plans.tiles import count_tiles
from autoseg.reports.progress import Progress
from autoseg.storage.files import write_bytes

_OUT_PER_IN = 0.8  # making, writing and scoring a mask, relative to reading and preprocessing its case


def _load(case: Case, model: Model) -> tuple[Volume, np.ndarray]:
    scan = load_scan(case.scan, model.preparation.channel_names)
    return scan, place(read_mask(case.label), scan)[0]


def validate(predictor: Predictor, cases: Sequence[Case], folder: Path) -> Evaluation:
    labels = predictor.model.labels
    counts = {}
    with Progress("Validating") as progress:
        for number, case in enumerate(cases):
            scan, reference = _load(case, predictor.model)
            mask = predictor(scan, progress.part(number, len(cases), case.name))
            suffix = mask_suffix(scan.path, labels.mask_values.max())
            write_bytes(folder / f"{case.name}{suffix}", encode_mask(mask, scan, suffix))
            counts[case.name] = count_pairs(reference, mask)
            if labels.alias is not None:
                counts[case.name] = merge_values(counts[case.name], labels.alias, labels.values[0])
    return evaluate_counts(counts, labels)


def rehearse(predictor: Predictor, cases: Sequence[Case], shapes: Sequence[Sequence[int]]) -> float:
    """The seconds that `validate` will take, from one case's files and a few tiles. `shapes` are resampled."""
    model = predictor.model
    sizes = [sum(path.stat().st_size for path in case.scan.files) for case in cases]
    typical = sizes.index(sorted(sizes)[(len(sizes) - 1) // 2])
    started = time.monotonic()
    preprocess(_load(cases[typical], model)[0], model.preparation, model.configuration, model.labels.outputs)
    files = (time.monotonic() - started) * (1 + _OUT_PER_IN) * sum(sizes) / sizes[typical]

    counts = [count_tiles(shape, model.configuration) for shape in shapes]
    batch = min(predictor.batch_size, max(counts))
    tiles = torch.zeros(batch, len(model.preparation.channels), *model.configuration.patch_size)
    timings: list[float] = []
    while len(timings) < 3 and (sum(timings) < 3 or predictor.runtime.kind != "cpu"):
        started = time.monotonic()
        predictor.logits(tiles).cpu()
        timings.append(time.monotonic() - started)
    return files + 1.2 * min(timings) * sum(counts) / batch
