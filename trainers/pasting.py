"""Lesions copied from the training cases to other places in the organ that holds them.

A dataset has few lesions, and most patches of the organ hold none. With copies, nearly each one teaches something.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from autoseg.core.volume import Box, pad_box
from autoseg.images import resampling
from autoseg.images.components import connected_components
from autoseg.images.label_maps import WHOLE
from autoseg.plans.model import TrainingSpec
from autoseg.plans.preparation import Channel
from autoseg.trainers.cache import Arrays

_MOST_COPIES = 3  # in the block around a patch
_WIDTHS = 0.08, 0.38  # of a copy, as shares of the patch's side
_LEAST_WIDTH, _MOST_GROWTH = 2.5, 2  # in voxels, and relative to the lesion's own
_STRETCHES, _CONTRASTS = (0.85, 1.18), (0.7, 1.2)
# An organ's own intensity varies with fat and with the contrast agent's phase. A dark one must not pass for a lesion.
_SHIFTED, _SHIFT = 0.5, 0.8  # a chance, and a deviation in normalised intensity
_LEAST_VOXELS, _LEAST_ROOM = 6, 200  # of a lesion that is copied, and of an organ that takes a copy
_MOST_KEPT = 8  # of a case's lesions
_RIM = 3  # voxels around a lesion, which show the organ's own intensity


@dataclass(frozen=True)
class _Lesion:
    maps: torch.Tensor  # its share of each voxel, its opacity, and each channel's contrast to the organ times that
    width: float  # of a ball of its volume, in voxels


class Paster:
    def __init__(
        self, model: TrainingSpec, holders: Mapping[int, Sequence[int]], open_case: Callable[[int], Arrays]
    ) -> None:
        """`holders` lists the cases that have each label index."""
        configuration, indices = model.configuration, {value: n for n, value in enumerate(model.learnt.values, 1)}
        pairs = (map(indices.get, pair) for pair in configuration.recipe.augmentation.hosts.items())
        self._hosts = {lesion: host for lesion, host in pairs if lesion and host and lesion in holders}
        self._holders, self._open_case, self._ignored = holders, open_case, len(indices) + 1
        self._ranges = [_range_of(channel) for channel in model.preparation.channels]
        side = math.prod(configuration.patch_size) ** (1 / 3)
        self._widths = [max(_LEAST_WIDTH, share * side) for share in _WIDTHS]
        self._lesions: dict[tuple[int, int], list[_Lesion]] = {}

    def paste(self, rng: np.random.Generator, image: np.ndarray, labels: np.ndarray) -> None:
        """Changes a block of a case in place, unless its labels leave a part of the organ unknown."""
        if labels[0].max() >= self._ignored:
            return
        image = image[: len(self._ranges)]
        for index, host in self._hosts.items():
            room = np.flatnonzero(labels[0] == host)
            for _ in range(rng.integers(_MOST_COPIES) + 1 if len(room) >= _LEAST_ROOM else 0):
                if lesions := self._lesions_of(int(rng.choice(self._holders[index])), index):
                    maps = self._varied(rng, lesions[rng.integers(len(lesions))])
                    _lay(maps, np.unravel_index(rng.choice(room), labels.shape[1:]), image, labels, index, host)
        for host in dict.fromkeys(self._hosts.values()):
            if rng.random() < _SHIFTED:
                organ = sum(_share_of(labels, i) for i in (host, *(i for i, h in self._hosts.items() if h == host)))
                image += organ * rng.normal(0, _SHIFT, (len(image), 1, 1, 1)).astype(np.float32)
        for channel, limits in zip(image, self._ranges, strict=True):
            channel.clip(*limits, out=channel)

    def _lesions_of(self, case: int, index: int) -> list[_Lesion]:
        if (case, index) not in self._lesions:
            arrays = self._open_case(case)
            is_whole = arrays.sparse is None  # or else its lesions are slices
            found = _lesions_in(arrays, index, self._hosts[index], self._widths[1]) if is_whole else []
            self._lesions[case, index] = found
        return self._lesions[case, index]

    def _varied(self, rng: np.random.Generator, lesion: _Lesion) -> np.ndarray:
        factor = min(np.exp(rng.uniform(*np.log(self._widths))) / lesion.width, _MOST_GROWTH)
        maps = _scaled(lesion.maps, factor * rng.uniform(*_STRETCHES, 3)).numpy()
        maps = np.flip(maps, tuple(np.flatnonzero(rng.integers(2, size=3)) + 1)).copy()
        maps[2:] *= rng.uniform(*_CONTRASTS)
        return maps


def _range_of(channel: Channel) -> tuple[float, float]:
    """Returns the least and the most that a channel can hold once it is normalised."""
    ct = channel.ct if channel.normalisation == "ct" else None
    return ((ct.low - ct.mean) / ct.std, (ct.high - ct.mean) / ct.std) if ct else (-math.inf, math.inf)


def _scaled(maps: torch.Tensor, factors: Sequence[float] | np.ndarray) -> torch.Tensor:
    shape = [max(1, round(size * factor)) for size, factor in zip(maps.shape[1:], factors, strict=True)]
    return resampling.apply(maps, resampling.matrices(maps.shape[1:], shape, "area", None))


def _share_of(labels: np.ndarray, index: int) -> np.ndarray:
    if len(labels) == 1:
        return (labels[0] == index).astype(np.float32)
    lesser = labels[2] / np.float32(WHOLE)
    return (labels[0] == index) * (1 - lesser) + (labels[1] == index) * lesser


def _lesions_in(case: Arrays, index: int, host: int, most_width: float) -> list[_Lesion]:
    """Returns a case's largest lesions, none kept wider than its widest copy."""
    numbers, counts = connected_components(case.labels[0] == index)
    boxes, lesions = ndimage.find_objects(numbers), []
    for number in np.argsort(-counts, kind="stable")[: min(_MOST_KEPT, np.count_nonzero(counts >= _LEAST_VOXELS))]:
        box = pad_box(boxes[number], [_RIM] * 3, numbers.shape)
        image, labels = (array[(slice(None), *box)] for array in (case.image, case.labels))
        near = ndimage.binary_dilation(numbers[box] == number + 1)
        rim = ndimage.binary_dilation(near, iterations=_RIM - 1) & ~near & (labels[0] == host)
        if rim.any():
            share, inside = _share_of(labels, index) * near, np.isin(labels[0], (index, host))
            opacity = np.maximum(share, ndimage.gaussian_filter(near.astype(np.float32), 0.6) * inside)
            contrast = image - np.median(image[:, rim], axis=1).reshape(-1, 1, 1, 1)
            maps = torch.from_numpy(np.concatenate([[share, opacity], contrast * opacity], dtype=np.float32))
            factor = min(1, most_width / (width := float(share.sum() * 6 / math.pi) ** (1 / 3)))
            lesions.append(_Lesion(_scaled(maps, [factor] * 3), width * factor))
    return lesions


def _lay(
    maps: np.ndarray, centre: Sequence[np.intp], image: np.ndarray, labels: np.ndarray, index: int, host: int
) -> None:
    """Lays a lesion's maps over the organ, and cuts them off where that ends."""
    corner = np.subtract(centre, np.array(maps.shape[1:]) // 2)
    low, high = np.maximum(corner, 0), np.minimum(corner + maps.shape[1:], labels.shape[1:])
    box: Box = (slice(None), *map(slice, low, high))
    image, labels, maps = image[box], labels[box], maps[(slice(None), *map(slice, low - corner, high - corner))]
    if not (organ := labels[0] == host).any():
        return
    share, opacity, contrast = maps[0] * organ, maps[1] * organ, maps[2 : 2 + len(image)] * organ
    image += contrast + opacity * (np.median(image[:, organ], axis=1).reshape(-1, 1, 1, 1) - image)
    labels[0][share > 0.5] = index
    if len(labels) > 1:
        lesser = np.round(WHOLE * np.minimum(share, 1 - share).clip(0))
        changed = (lesser > labels[2]) | (share > 0.5)
        labels[1][changed], labels[2][changed] = np.where(share > 0.5, host, index)[changed], lesser[changed]
