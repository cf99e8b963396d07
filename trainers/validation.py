"""Scoring a fold's left-out cases on their own grids, exactly as `predict` and `evaluate` would."""

import time
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import torch

from autoseg.core.files import write_bytes
from autoseg.core.progress import Progress
from autoseg.datasets.layouts import Case
from autoseg.datasets.references import load_case
from autoseg.evaluation.overlap import Evaluation, count_case, evaluate_counts
from autoseg.images.correction import correct
from autoseg.inference.handovers.base import prepare
from autoseg.inference.predictor import CasePredictor, mask_of
from autoseg.inference.stage import Stage
from autoseg.io.formats import encode_mask, mask_suffix
from autoseg.plans.configuration import Configuration, resampled_shape
from autoseg.plans.tiles import count_tiles
from autoseg.trainers.handovers import training_for

_OUT_PER_IN = 0.8  # making, writing and scoring a mask, relative to reading and preprocessing its case


def validate(predictor: CasePredictor, cases: Sequence[Case], folder: Path) -> tuple[Evaluation, dict[str, Any]]:
    """Writes the cases' masks, and returns their scores and what the handover adds to the fold's `Outcome`."""
    model, labels = predictor.stage.model, predictor.stage.model.learnt
    assert isinstance(model.configuration, Configuration)
    handover, counts, observed = training_for(model.configuration), {}, list[Any]()
    with Progress("Validating") as progress:
        for number, case in enumerate(cases):
            scan, reference = load_case(case, model)
            prediction = predictor(scan, progress.part(number, len(cases), case.name))
            mask = mask_of([prediction])
            suffix = mask_suffix(case.scan.sources[0], labels.mask_values.max())
            write_bytes(folder / f"{case.name}{suffix}", encode_mask(mask, scan, suffix))
            counts[case.name] = count_case(reference, mask)
            observed += filter(None, [handover.observe(prediction, reference)])
    return evaluate_counts(counts, labels), handover.summarise(observed, labels) if observed else {}


def rehearse(
    predictor: CasePredictor, cases: Sequence[Case], shapes: Sequence[tuple[int, ...]], effort: float
) -> float:
    """Returns the seconds that `validate` will take, from one case's files and a few tiles.

    `shapes` are resampled, and `effort` is the last stage's work relative to one sweep over them.
    """
    stage, coarse = predictor.stage, predictor.coarse
    sizes = [sum(path.stat().st_size for path in case.scan.files) for case in cases]
    typical = sizes.index(sorted(sizes)[(len(sizes) - 1) // 2])
    started = time.monotonic()
    scan = correct(load_case(cases[typical], stage.model)[0], stage.model.preparation)
    for preprocessed_for in filter(None, (stage, coarse)):
        prepare(scan, preprocessed_for)
    seconds = (time.monotonic() - started) * (1 + _OUT_PER_IN) * sum(sizes) / sizes[typical]
    if coarse:
        spacings = stage.model.configuration.spacing, coarse.model.configuration.spacing
        seconds += _sweep_seconds(coarse, [resampled_shape(shape, *spacings) for shape in shapes])
    return seconds + effort * _sweep_seconds(stage, shapes)


def try_one(predictor: CasePredictor, shapes: Mapping[Case, tuple[int, ...]]) -> float:
    """Returns the seconds that `validate` will take, from predicting its median case."""
    case = sorted(shapes, key=lambda case: prod(shapes[case]))[(len(shapes) - 1) // 2]
    started = time.monotonic()
    mask_of([predictor(load_case(case, predictor.stage.model)[0])])
    return (time.monotonic() - started) * sum(map(prod, shapes.values())) / prod(shapes[case])


def _sweep_seconds(stage: Stage, shapes: Sequence[tuple[int, ...]]) -> float:
    model, configuration = stage.model, stage.model.configuration
    counts = [count_tiles(shape, configuration) for shape in shapes]
    batch = min(stage.batch_size(configuration.patch_size), round(max(counts)) or 1)
    guided = configuration.method.previous_channels(model.labels)
    tiles = torch.zeros(
        batch, len(model.preparation.channels) + 1 if guided else model.inputs, *configuration.patch_size
    )
    forward = stage.forwards(configuration.method.first_part)[0]
    timings: list[float] = []
    while len(timings) < 3 and (sum(timings) < 3 or stage.runtime.kind != "cpu"):
        started = time.monotonic()
        forward(tiles)
        stage.runtime.synchronise()
        timings.append(time.monotonic() - started)
    return 1.2 * min(timings) * sum(counts) / batch
