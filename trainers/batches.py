"""Crops loaded ahead in the background, and turned into augmented batches on the training device."""

import itertools
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoseg.core.errors import AutosegError
from autoseg.plans.model import TrainingSpec
from autoseg.runtime.devices import to_device
from autoseg.trainers import spatial
from autoseg.trainers.handovers import training_for
from autoseg.trainers.intensity import apply_changes
from autoseg.trainers.loss import Batch
from autoseg.trainers.sampling import Crops, Sampler


def load_ahead(sampler: Sampler, first_step: int, threads: int, device: str) -> Generator[Crops]:
    gpu = torch.cuda.current_device() if device == "cuda" else None

    def load(step: int) -> Crops:
        crops = sampler.crops(step)
        if gpu is None:
            return crops
        with torch.cuda.device(gpu):  # pinned memory is copied while the GPU works
            pinned: Any = {name: part.pin_memory() for name, part in vars(crops).items() if isinstance(part, Tensor)}
        return replace(crops, **pinned)

    steps = itertools.count(first_step)
    with ThreadPoolExecutor(threads) as pool:
        pending = deque(pool.submit(load, next(steps)) for _ in range(threads))
        for step in steps:
            try:
                crops = pending.popleft().result()
            except (AutosegError, MemoryError):
                raise
            except Exception as error:
                raise AutosegError(
                    f"The worker that loads patches died of {error!r}. The same command resumes."
                ) from error
            pending.append(pool.submit(load, step))
            yield crops


def augment(crops: Crops, model: TrainingSpec, device: str) -> Batch:
    labels, configuration = model.learnt, model.configuration
    knots = None if crops.knots is None else to_device(crops.knots, device)
    grid = spatial.sampling_grid(to_device(crops.affines, device), configuration.patch_size, knots)
    images, maps = spatial.warp(to_device(crops.images, device), grid), to_device(crops.labels, device)
    if configuration.is_split:
        images[:, :-1] = _change_intensities(images[:, :-1].contiguous(), crops, model)
    else:
        images = _change_intensities(images, crops, model)

    ignores = labels.ignore is not None
    count = len(labels.values) + (2 if ignores else 1)
    probabilities = spatial.warp_labels(maps, grid, count, soft=configuration.recipe.soft_labels)
    if labels.has_regions:
        membership = to_device(labels.membership()[:count], device)
        targets = (membership.T @ probabilities.flatten(2)).unflatten(2, probabilities.shape[2:])
    else:
        targets = probabilities[:, : labels.outputs]
    loss_mask = 1 - probabilities[:, -1:] if ignores else None
    unknown = None
    if crops.unknown is not None:
        unknown = to_device(crops.unknown, device).view(*crops.unknown.shape, *[1] * len(configuration.patch_size))
        targets = targets.masked_fill(unknown, 0)
    skeletons = None if crops.skeletons is None else spatial.warp(to_device(crops.skeletons, device).float(), grid)
    batch = Batch(images, targets, loss_mask, crops.view, crops.seed, unknown, skeletons)
    if crops.previous is None:
        return batch
    previous = spatial.warp_nearest(to_device(crops.previous, device), grid)
    return training_for(configuration).attach(batch, previous, labels)


def _change_intensities(images: Tensor, crops: Crops, model: TrainingSpec) -> Tensor:
    channels, shape = model.preparation.channels, images.shape
    in_plane = model.configuration.recipe.augmentation.in_plane
    if len(model.configuration.method.neighbours) > 1:  # adjacent slices are one image, and change alike
        images, in_plane = images.unflatten(1, (len(channels), -1)), True
    masked = [channel.normalisation == "masked_zscore" for channel in channels]
    body = images[:, masked] != 0 if any(masked) else None
    images = apply_changes(images, crops.changes, in_plane=in_plane)
    if body is not None:
        images[:, masked] *= body
    return images.reshape(shape)
