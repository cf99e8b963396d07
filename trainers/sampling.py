"""Which part of which case a step sees. A step's draws depend on the seed and its number alone."""

import bisect
import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoseg.plans.configuration import Configuration
from autoseg.plans.model import TrainingSpec
from autoseg.trainers.cache import Arrays, CachedCase
from autoseg.trainers.handovers import training_for
from autoseg.trainers.intensity import Change, draw_changes
from autoseg.trainers.pasting import Paster
from autoseg.trainers.spatial import draw_knots, draw_pose, pose_matrices

# Opening a file takes longer than cutting a patch from a small case, so those are held in memory.
_HELD_CASE_BYTES, _HELD_BYTES = 2**23, 2**29
_OFF_CENTRE = 0.3  # of the patch: how far a foreground voxel may lie from its centre
_OVERHANG = 0.08  # of the patch: how far it may hang over the case's edge, beyond need

_Box = tuple[Any, ...]  # an index into (channel, *axes): slices, and a number for the slice of a 2D patch


@dataclass(frozen=True)
class Crops:
    """The blocks that a batch's patches are resampled from, padded to one shape, and all that was drawn."""

    images: Tensor
    labels: Tensor
    previous: Tensor | None
    skeletons: Tensor | None
    bodies: Tensor | None
    unknown: Tensor | None  # (batch, output)
    has_sparse_cases: bool  # whether `labels` may hold the ignore label's index, though there is no such label
    affines: Tensor
    knots: Tensor | None  # (batch, axis, *knots), of the elastic deformations
    view: int  # the axis that 2D patches are slices of
    changes: list[Change]
    seed: int  # for what a loss draws
    label_extent: tuple[int, ...]  # of the foreground of the whole batch's first case, along the patch's axes
    processor_seconds: float


class _Draw(NamedTuple):
    """What is drawn for one patch. It takes no file, so every process can draw for the whole batch."""

    case: int
    location: int | None  # the row of the case's locations that the patch must hold
    level: int  # the slice of a 2D patch without a location
    pose: list[float]
    chances: np.ndarray  # (2, axis), from 0 to 1: where the patch lies
    knots: np.ndarray | None


class Sampler:
    def __init__(
        self,
        cases: Sequence[CachedCase],
        configuration: Configuration,
        seed: int,
        share: slice = slice(None),
        *,
        teaches: TrainingSpec | None = None,
    ) -> None:
        """Draws whole batches, and loads the samples in `share`.

        If it `teaches` a model, it pastes lesions, and a label that no case is annotated for counts as absent: an
        untrained output may fire anywhere.
        """
        if configuration.served_label:  # a case that is not annotated for that one label has nothing to teach
            cases = [case for case in cases if case.open().unknown is None] or cases
        self._share = range(configuration.batch_size)[share]
        self._cases, self._configuration, self._seed = cases, configuration, seed
        self._shapes: list[tuple[int, ...]] = []
        self._rows: list[dict[int, tuple[int, int]]] = []  # of each case's locations, by label index
        self._extents: list[list[int]] = []  # of each case's foreground
        self._holders: dict[int, list[int]] = {}
        self._held: dict[int, Arrays] = {}
        self._has_sparse_cases = False
        self._never_annotated: np.ndarray | bool = teaches is not None  # by output
        room = _HELD_BYTES
        for number, case in enumerate(cases):
            arrays = case.open()
            indices, starts, counts = np.unique(arrays.locations[:, 0], return_index=True, return_counts=True)
            self._shapes.append(arrays.image.shape[1:])
            self._rows.append({int(i): (int(a), int(a + n)) for i, a, n in zip(indices, starts, counts, strict=True)})
            labelled = arrays.locations[arrays.locations[:, 0] > 0, 1:]
            self._extents.append((np.ptp(labelled, axis=0) + 1).tolist() if len(labelled) else [1] * labelled.shape[1])
            self._has_sparse_cases |= arrays.sparse is not None
            self._never_annotated &= False if arrays.unknown is None else arrays.unknown
            for index in self._rows[-1]:
                self._holders.setdefault(index, []).append(number)
            if (size := sum(array.nbytes for array in arrays if array is not None)) <= min(room, _HELD_CASE_BYTES):
                self._held[number], room = copy.deepcopy(arrays), room - size
        if self._has_sparse_cases:  # the whole ones list no background, as any of theirs will do
            self._holders[0] = list(range(len(cases)))
        self._foreground = sorted(self._holders.keys() - {0})
        # In proportion to its cases a rare label would hardly be seen; in equal parts it would be learnt by heart.
        weights = np.sqrt([len(self._holders[index]) for index in self._foreground])
        self._thresholds = (weights.cumsum() / weights.sum())[:-1].tolist()
        pastes = configuration.recipe.augmentation.pasting
        self._paster = Paster(teaches, self._holders, self._open) if teaches and pastes else None

    def _open(self, case: int) -> Arrays:
        return self._held.get(case) or self._cases[case].open()

    def _draw_place(self, rng: np.random.Generator, *, foreground: bool) -> tuple[int, int | None]:
        """Returns a case, and the row of its locations that the patch must hold, if any."""
        if self._configuration.recipe.conventions == "nnunet":  # a case first, and then one of its labels
            case = int(rng.integers(len(self._cases)))
            labels = [index for index in self._rows[case] if index and foreground]
            index = labels[rng.integers(len(labels))] if labels else 0
        elif foreground and self._foreground:
            index = self._foreground[bisect.bisect(self._thresholds, rng.random())]
            case = self._holders[index][rng.integers(len(self._holders[index]))]
        else:  # with an ignore label or a region, most of a scan may have nothing to teach, and index 0 lists the rest
            index, holders = 0, self._holders.get(0, range(len(self._cases)))
            case = holders[rng.integers(len(holders))]
        return case, int(rng.integers(*self._rows[case][index])) if index in self._rows[case] else None

    def _draw(self, rng: np.random.Generator, view: int, spacing: Sequence[float], *, foreground: bool) -> _Draw:
        augmentation, patch = self._configuration.recipe.augmentation, self._configuration.patch_size
        case, location = self._draw_place(rng, foreground=foreground)
        level = int(rng.integers(self._shapes[case][view])) if len(patch) == 2 and location is None else 0
        pose, chances = draw_pose(rng, augmentation, len(patch)), rng.random((2, len(patch)))
        return _Draw(case, location, level, pose, chances, draw_knots(rng, augmentation, spacing, patch))

    def crops(self, step: int) -> Crops:
        started = time.thread_time()
        rng = np.random.default_rng((self._seed, step))
        configuration, recipe = self._configuration, self._configuration.recipe
        size, neighbours = configuration.batch_size, configuration.method.neighbours
        aimed = max(round(size * recipe.foreground_share), 1 if recipe.foreground_share else 0)
        view, spacing = configuration.method.views[step % len(configuration.method.views)], configuration.spacing
        if len(spacing) > len(configuration.patch_size):
            spacing = spacing[:view] + spacing[view + 1 :]
        draws = [self._draw(rng, view, spacing, foreground=number < aimed) for number in range(size)]
        extent = self._extents[draws[0].case]
        extent = extent[:view] + extent[view + 1 :] if len(spacing) < len(extent) else extent
        draws = draws[self._share.start : self._share.stop]
        opened = {case: self._open(case) for case in {draw.case for draw in draws}}
        cases, knots = [opened[draw.case] for draw in draws], _or_zeros([draw.knots for draw in draws])
        boxes, affines = self._lay_out(draws, cases, knots, view, spacing)

        def blocks(name: str) -> list[np.ndarray]:
            """Returns each sample's block of that array, or nothing if the cases have none."""
            arrays = [getattr(case, name) for case in cases]
            return [] if arrays[0] is None else [array[box] for array, box in zip(arrays, boxes, strict=True)]

        images, labels = blocks("image"), blocks("labels")
        if self._paster:
            for number, sample in enumerate(self._share):
                own = np.random.default_rng((self._seed, step, 1 + sample, 1))
                if cases[number].unknown is None and own.random() < recipe.augmentation.pasting:
                    images[number], labels[number] = images[number].astype(np.float32), labels[number].copy()
                    self._paster.paste(own, images[number], labels[number])
        if len(neighbours) > 1:
            images = [
                _with_neighbours(case.image, box, view, neighbours) for case, box in zip(cases, boxes, strict=True)
            ]
        previous = [
            training_for(configuration).perturb(np.random.default_rng((self._seed, step, 1 + sample)), block)
            for sample, block in zip(self._share, blocks("previous"), strict=False)
        ]
        channels = len(cases[0].image) - int(configuration.is_split)
        rows = range(self._share.start * channels, self._share.stop * channels)
        changes = (change.among(rows) for change in draw_changes(rng, recipe.augmentation, size, channels))
        return Crops(
            images=_stack(images, np.float32),
            labels=_stack(labels, np.uint8 if cases[0].labels.dtype == np.uint8 else np.int16),
            previous=_stack(previous, np.float32) if previous else None,
            skeletons=None if cases[0].skeleton is None else _stack(blocks("skeleton"), np.uint8),
            bodies=None if cases[0].body is None else _stack(blocks("body"), np.uint8),
            unknown=_or_zeros([None if x.unknown is None else x.unknown > self._never_annotated for x in cases]),
            has_sparse_cases=self._has_sparse_cases,
            affines=torch.from_numpy(affines.astype(np.float32)),
            knots=knots,
            view=view,
            changes=[change for change in changes if len(change.rows)],
            seed=int(rng.integers(2**62)),
            label_extent=tuple(extent),
            processor_seconds=time.thread_time() - started,
        )

    def _lay_out(
        self, draws: Sequence[_Draw], cases: Sequence[Arrays], knots: Tensor | None, view: int, spacing: Sequence[float]
    ) -> tuple[list[_Box], np.ndarray]:
        """Returns the part of its case that each patch draws on, and the affine map from the patch into that part."""
        recipe, patch = self._configuration.recipe, np.array(self._configuration.patch_size)
        aimed = np.array([[draw.location is not None] for draw in draws])
        shapes = np.array([self._shapes[draw.case] for draw in draws])
        voxels = np.array(
            [
                [draw.level] * shapes.shape[1] if draw.location is None else case.locations[draw.location, 1:].tolist()
                for draw, case in zip(draws, cases, strict=True)
            ]
        )
        levels = voxels[:, view].tolist()
        if len(patch) == 2:
            shapes, voxels = np.delete(shapes, view, 1), np.delete(voxels, view, 1)
        place = _nnunet_corners if recipe.conventions == "nnunet" else _corners
        centres = place(np.array([draw.chances for draw in draws]), shapes, patch, voxels, aimed) + (patch - 1) / 2
        matrices = pose_matrices(np.array([draw.pose for draw in draws]), recipe.augmentation, spacing)
        reach = np.abs(matrices) @ (patch - 1) / 2
        if knots is not None:
            reach += 1.5 * np.abs(knots.flatten(2).numpy()).max(2)  # a spline overshoots its knots
        lows = np.clip(np.floor(centres - reach), 0, shapes - 1).astype(int)
        highs = np.clip(np.ceil(centres + reach) + 1, lows + 1, shapes).astype(int)
        boxes: list[_Box] = [
            (slice(None), *map(slice, *ends)) for ends in zip(lows.tolist(), highs.tolist(), strict=True)
        ]
        if len(patch) == 2:
            boxes = [(*box[: view + 1], level, *box[view + 1 :]) for box, level in zip(boxes, levels, strict=True)]
        return boxes, np.concatenate([matrices, (centres - lows)[..., None]], 2)


def _corners(
    chances: np.ndarray, shapes: np.ndarray, patch: np.ndarray, voxels: np.ndarray, aimed: np.ndarray
) -> np.ndarray:
    """Returns each patch's first voxel, before it is turned or scaled. An aimed one holds its voxel."""
    shift, overhang = 2 * chances.swapaxes(0, 1) - 1
    middle, slack = (shapes - 1) / 2, np.maximum(shapes - patch, 0) / 2
    # Drawn too wide and then pulled in, since a patch seldom reaches an edge otherwise, yet a tile always does.
    anywhere = shift * (slack + np.minimum(slack, patch / 4))
    offsets = np.clip(np.where(aimed, voxels - middle + shift * _OFF_CENTRE * patch, anywhere), -slack, slack)
    corners = np.round(middle + (offsets + overhang * _OVERHANG * patch) - (patch - 1) / 2)
    return np.where(aimed, np.clip(corners, voxels - patch + 1, voxels), corners)


def _nnunet_corners(
    chances: np.ndarray, shapes: np.ndarray, patch: np.ndarray, voxels: np.ndarray, aimed: np.ndarray
) -> np.ndarray:
    """As nnU-Net: evenly within the case, or centred on the voxel and then pushed in at the low edges alone."""
    lowest = np.minimum((shapes - patch) // 2, 0)
    anywhere = lowest + np.floor(chances[:, 0] * (np.maximum(shapes - patch, 0) + 1))
    return np.where(aimed, np.maximum(voxels - patch // 2, lowest), anywhere)


def _with_neighbours(image: np.ndarray, box: _Box, view: int, neighbours: Sequence[int]) -> np.ndarray:
    """Returns a slice's block with those of the slices beside it, as channels."""
    levels = np.clip(np.add(neighbours, box[view + 1]), 0, image.shape[view + 1] - 1)
    boxes: list[_Box] = [(*box[: view + 1], level, *box[view + 2 :]) for level in levels]
    return np.concatenate(np.stack([image[box] for box in boxes], 1))


def _or_zeros(arrays: Sequence[np.ndarray | None]) -> Tensor | None:
    """Stacks the arrays, with zeros for the missing ones, unless all are missing."""
    if (some := next((array for array in arrays if array is not None), None)) is None:
        return None
    zeros = np.zeros_like(some)
    return torch.from_numpy(np.stack([zeros if array is None else array for array in arrays]))


def _stack(blocks: Sequence[np.ndarray], dtype: Any) -> Tensor:
    """Stacks the blocks, padded with zeros to one shape."""
    shapes = [block.shape for block in blocks]
    stacked = np.zeros((len(blocks), *map(max, zip(*shapes, strict=True))), dtype)
    for number, block in enumerate(blocks):
        stacked[number][tuple(map(slice, block.shape))] = block
    return torch.from_numpy(stacked)
