"""Which part of which case a step sees. A step's draws depend on the seed and its number alone."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoseg.plans.configuration import Configuration
from autoseg.trainers.cache import Arrays, CachedCase
from autoseg.trainers.handovers import training_for
from autoseg.trainers.intensity import Change, draw_changes
from autoseg.trainers.spatial import draw_knots, draw_matrix

_OFF_CENTRE = 0.3  # of the patch: how far a foreground voxel may lie from its centre
_OVERHANG = 0.08  # of the patch: how far it may hang over the case's edge, beyond need


@dataclass(frozen=True)
class Crops:
    """The blocks that a batch's patches are resampled from, padded to one shape, and all that was drawn."""

    images: Tensor
    labels: Tensor
    previous: Tensor | None
    skeletons: Tensor | None
    unknown: Tensor | None  # (batch, output)
    affines: Tensor
    knots: Tensor | None  # (batch, axis, *knots), of the elastic deformations
    view: int  # the axis that 2D patches are slices of
    changes: list[Change]
    seed: int  # for what a loss draws
    processor_seconds: float


class _Crop(NamedTuple):
    image: np.ndarray
    labels: np.ndarray
    previous: np.ndarray | None
    skeleton: np.ndarray | None
    unknown: np.ndarray | None
    affine: np.ndarray
    knots: np.ndarray | None


class Sampler:
    def __init__(
        self, cases: Sequence[CachedCase], configuration: Configuration, seed: int, share: slice = slice(None)
    ) -> None:
        """Draws whole batches, and loads the samples in `share`."""
        self._share = range(configuration.batch_size)[share]
        self._cases, self._configuration, self._seed = cases, configuration, seed
        self._holders: dict[int, list[int]] = {}
        for number, case in enumerate(cases):
            for index in np.unique(case.open().locations[:, 0]).tolist():
                self._holders.setdefault(index, []).append(number)
        self._foreground = sorted(self._holders.keys() - {0})
        # In proportion to its cases a rare label would hardly be seen; in equal parts it would be learnt by heart.
        self._weights = np.sqrt([len(self._holders[index]) for index in self._foreground])

    def _draw_place(self, rng: np.random.Generator, *, foreground: bool) -> tuple[Arrays, np.ndarray | None]:
        """Returns a case, and the voxel that the patch must hold, if any."""
        if foreground and self._foreground:
            index = int(rng.choice(self._foreground, p=self._weights / self._weights.sum()))
        elif 0 in self._holders:
            index = 0  # with an ignore label, most of a scan may have nothing to teach
        else:
            return self._cases[int(rng.integers(len(self._cases)))].open(), None
        case = self._cases[rng.choice(self._holders[index])].open()
        return case, case.locations[rng.integers(*np.searchsorted(case.locations[:, 0], (index, index + 1))), 1:]

    def crops(self, step: int) -> Crops:
        started = time.thread_time()
        rng = np.random.default_rng((self._seed, step))
        configuration, recipe = self._configuration, self._configuration.recipe
        size = configuration.batch_size
        aimed = max(round(size * recipe.foreground_share), 1 if recipe.foreground_share else 0)
        view = configuration.method.views[step % len(configuration.method.views)]
        crops = [self._crop(rng, view, foreground=number < aimed) for number in range(size)]
        crops = crops[self._share.start : self._share.stop]
        labels = _stack([crop.labels for crop in crops])
        previous = [crop.previous for crop in crops if crop.previous is not None]
        channels = len(crops[0].image) // len(configuration.method.neighbours) - int(configuration.is_split)
        skeletons = [crop.skeleton for crop in crops if crop.skeleton is not None]
        rows = range(self._share.start * channels, self._share.stop * channels)
        changes = (change.among(rows) for change in draw_changes(rng, recipe.augmentation, size, channels))
        return Crops(
            images=torch.from_numpy(_stack([crop.image for crop in crops])),
            labels=torch.from_numpy(labels if labels.dtype == np.uint8 else labels.astype(np.int16)),
            previous=torch.from_numpy(_stack(previous).astype(np.float32)) if previous else None,
            skeletons=torch.from_numpy(_stack(skeletons)) if skeletons else None,
            unknown=_or_zeros([crop.unknown for crop in crops]),
            affines=torch.from_numpy(np.array([crop.affine for crop in crops], np.float32)),
            knots=_or_zeros([crop.knots for crop in crops]),
            view=view,
            changes=[change for change in changes if len(change.rows)],
            seed=int(rng.integers(2**62)),
            processor_seconds=time.thread_time() - started,
        )

    def _crop(self, rng: np.random.Generator, view: int, *, foreground: bool) -> _Crop:
        configuration, augmentation = self._configuration, self._configuration.recipe.augmentation
        (image, labels, _, previous, unknown, skeleton), voxel = self._draw_place(rng, foreground=foreground)
        spacing = configuration.spacing
        if len(configuration.patch_size) == 2:
            level = rng.integers(image.shape[view + 1]) if voxel is None else voxel[view]
            image, labels = (np.moveaxis(array, view + 1, 1) for array in (image, labels))
            labels, voxel = labels[:, level], None if voxel is None else np.delete(voxel, view)
            skeleton = None if skeleton is None else skeleton[(slice(None),) * (view + 1) + (level,)]
            slices = image[:, np.clip(level + np.array(configuration.method.neighbours), 0, image.shape[1] - 1)]
            image = slices.reshape(-1, *image.shape[2:])
            spacing = spacing[:view] + spacing[view + 1 :] if len(spacing) == 3 else spacing
        shape, patch = np.array(image.shape[1:]), np.array(configuration.patch_size)
        matrix = draw_matrix(rng, augmentation, spacing)
        centre = draw_centre(rng, shape, patch, voxel)
        reach = np.abs(matrix) @ (patch - 1) / 2
        if (knots := draw_knots(rng, augmentation, spacing, configuration.patch_size)) is not None:
            reach += 1.5 * np.abs(knots).reshape(len(knots), -1).max(axis=1)  # a spline overshoots its knots
        low = np.clip(np.floor(centre - reach), 0, shape - 1).astype(int)
        high = np.clip(np.ceil(centre + reach) + 1, low + 1, shape).astype(int)
        box = (slice(None), *map(slice, low, high))
        skeleton = None if skeleton is None else skeleton[box]
        previous = None if previous is None else training_for(configuration).perturb(rng, previous[box])
        return _Crop(
            image[box], labels[box], previous, skeleton, unknown, np.column_stack([matrix, centre - low]), knots
        )


def draw_centre(rng: np.random.Generator, shape: np.ndarray, patch: np.ndarray, voxel: np.ndarray | None) -> np.ndarray:
    """Returns a patch's centre, such that without rotation or scaling its voxels fall on the case's own."""
    middle, slack = (shape - 1) / 2, np.maximum(shape - patch, 0) / 2
    if voxel is None:
        # Drawn too wide and then pulled in, since a patch seldom reaches an edge otherwise, yet a tile always does.
        offset = np.clip(rng.uniform(-1, 1, len(shape)) * (slack + np.minimum(slack, patch / 4)), -slack, slack)
    else:
        offset = np.clip(voxel - middle + rng.uniform(-1, 1, len(shape)) * _OFF_CENTRE * patch, -slack, slack)
    offset += rng.uniform(-1, 1, len(shape)) * _OVERHANG * patch
    half = (patch - 1) / 2
    corner = np.round(middle + offset - half)
    return (corner if voxel is None else np.clip(corner, voxel - patch + 1, voxel)) + half


def _or_zeros(arrays: Sequence[np.ndarray | None]) -> Tensor | None:
    """Stacks the arrays, with zeros for the missing ones, unless all are missing."""
    if (some := next((array for array in arrays if array is not None), None)) is None:
        return None
    zeros = np.zeros_like(some)
    return torch.from_numpy(np.stack([zeros if array is None else array for array in arrays]))


def _stack(blocks: Sequence[np.ndarray]) -> np.ndarray:
    stacked = np.zeros((len(blocks), *np.max([b.shape for b in blocks], axis=0)), np.result_type(*blocks))
    for target, block in zip(stacked, blocks, strict=True):
        target[tuple(map(slice, block.shape))] = block
    return stacked
