"""Scoring a fold's left-out cases on their own grids, exactly as `predict` and `evaluate` would."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from autoseg.core.files import write_bytes
from autoseg.core.progress import Progress
from autoseg.datasets.layouts import Case
from autoseg.datasets.references import load_case
from autoseg.evaluation.overlap import Evaluation, count_pairs, evaluate_counts
from autoseg.images.correction import correct
from autoseg.images.resampling import nearest
from autoseg.inference.predictor import CasePredictor, Prediction, mask_of, prepare
from autoseg.inference.stage import Stage
from autoseg.io.formats import encode_mask, mask_suffix
from autoseg.plans.configuration import resampled_shape
from autoseg.plans.handover import CoarseLabels
from autoseg.plans.model import Iterated, Searched
from autoseg.plans.tiles import count_tiles

_OUT_PER_IN = 0.8  # making, writing and scoring a mask, relative to reading and preprocessing its case


@dataclass(frozen=True)
class Validation:
    evaluation: Evaluation
    searched: Searched | None
    iterated: Iterated | None


def validate(predictor: CasePredictor, cases: Sequence[Case], folder: Path) -> Validation:
    model, labels = predictor.stage.model, predictor.stage.model.learnt
    counts, coarse_counts, rounds = {}, {}, []
    searches = np.zeros(4, np.int64)
    with Progress("Validating") as progress:
        for number, case in enumerate(cases):
            scan, reference = load_case(case, model)
            prediction = predictor(scan, progress.part(number, len(cases), case.name))
            mask = mask_of([prediction])
            suffix = mask_suffix(case.scan.sources[0], labels.mask_values.max())
            write_bytes(folder / f"{case.name}{suffix}", encode_mask(mask, scan, suffix))
            counts[case.name] = count_pairs(*reference.beside(mask))
            if search := prediction.search:
                labelled = (reference.mask != 0) & (reference.mask != (labels.ignore or 0))
                searches += (held_by_region(prediction, labelled), labelled.sum(), search.tiles, search.sweep_tiles)
            if prediction.coarse_logits is not None:
                coarse_mask = mask_of([replace(prediction, logits=prediction.coarse_logits)])
                coarse_counts[case.name] = count_pairs(*reference.beside(coarse_mask))
                rounds.append(prediction.rounds)
    held, total, tiles, sweep_tiles = searches.tolist()
    return Validation(
        evaluate_counts(counts, labels),
        Searched(recall=held / total if total else None, tiles=tiles, sweep_tiles=sweep_tiles) if tiles else None,
        Iterated(coarse_dice=evaluate_counts(coarse_counts, labels).mean["dice"], rounds=fmean(rounds))
        if rounds
        else None,
    )


def held_by_region(prediction: Prediction, labelled: np.ndarray) -> int:
    """How many of a canonical mask's voxels lie in the prediction's candidate region."""
    assert prediction.search
    frame = prediction.frame
    return int(np.count_nonzero(frame.view(labelled) & nearest(prediction.search.roi, frame.cropped_shape)))


def rehearse(
    predictor: CasePredictor, cases: Sequence[Case], shapes: Sequence[tuple[int, ...]], effort: float
) -> float:
    """The seconds that `validate` will take, from one case's files and a few tiles.

    `shapes` are resampled, and `effort` is the last stage's work relative to one sweep over them.
    """
    stage, coarse = predictor.stage, predictor.coarse
    sizes = [sum(path.stat().st_size for path in case.scan.files) for case in cases]
    typical = sizes.index(sorted(sizes)[(len(sizes) - 1) // 2])
    started = time.monotonic()
    scan = correct(load_case(cases[typical], stage.model)[0], stage.model.preparation)
    for each in filter(None, (stage, coarse)):
        prepare(scan, each)
    seconds = (time.monotonic() - started) * (1 + _OUT_PER_IN) * sum(sizes) / sizes[typical]
    if coarse:
        spacings = stage.model.configuration.spacing, coarse.model.configuration.spacing
        seconds += _sweep_seconds(coarse, [resampled_shape(shape, *spacings) for shape in shapes])
    return seconds + effort * _sweep_seconds(stage, shapes)


def try_one(predictor: CasePredictor, shapes: Mapping[Case, tuple[int, ...]]) -> float:
    """The seconds that `validate` will take, from predicting its median case."""
    case = sorted(shapes, key=lambda case: prod(shapes[case]))[(len(shapes) - 1) // 2]
    started = time.monotonic()
    mask_of([predictor(load_case(case, predictor.stage.model)[0])])
    return (time.monotonic() - started) * sum(map(prod, shapes.values())) / prod(shapes[case])


def _sweep_seconds(stage: Stage, shapes: Sequence[tuple[int, ...]]) -> float:
    model, configuration = stage.model, stage.model.configuration
    counts = [count_tiles(shape, configuration) for shape in shapes]
    batch = min(stage.batch_size(configuration.patch_size), round(max(counts)) or 1)
    guided = isinstance(configuration.handover, CoarseLabels)
    tiles = torch.zeros(
        batch, len(model.preparation.channels) + 1 if guided else model.inputs, *configuration.patch_size
    )
    forward = stage.forwards("coarse.0" if configuration.saliency else "")[0]
    timings: list[float] = []
    while len(timings) < 3 and (sum(timings) < 3 or stage.runtime.kind != "cpu"):
        started = time.monotonic()
        forward(tiles)
        stage.runtime.synchronise()
        timings.append(time.monotonic() - started)
    return 1.2 * min(timings) * sum(counts) / batch
