"""Preprocessed cases on disk, each under a digest of all that it was made from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
from safetensors import SafetensorError
from scipy import ndimage

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, write_bytes
from autoseg.core.volume import bounding_box
from autoseg.datasets.layouts import Case
from autoseg.datasets.references import load_case
from autoseg.datasets.slices import Slices
from autoseg.images.components import skeleton_of
from autoseg.images.correction import correct
from autoseg.images.frame import Frame
from autoseg.images.preprocessing import preprocess
from autoseg.images.resampling import nearest
from autoseg.plans.labels import Labels
from autoseg.plans.model import TrainingSpec
from autoseg.trainers.look_alikes import look_alikes

_FORMAT_VERSION = 2
_LOCATIONS_PER_LABEL = 2000
_MOST_MASKED = 0.05


class Arrays(NamedTuple):
    image: np.ndarray  # (channel, *axes)
    labels: np.ndarray  # as `resample_labels` gives them; without the runner-up unless the recipe has soft labels
    locations: np.ndarray  # rows of (label index, *voxel), sorted by label
    previous: np.ndarray | None = None  # (1, *axes): the coarse stage's label indices, or 1 in its candidate region
    unknown: np.ndarray | None = None  # (output,): true for the labels that it was not annotated for, if any
    skeleton: np.ndarray | None = None  # (1, *axes): 1 near the tubular labels' centrelines
    body: np.ndarray | None = None  # (1, *axes): 1 where nnU-Net's normalisation mask keeps the image
    sparse: np.ndarray | None = None  # (1,), where slices that are not annotated have the ignore label's index


@dataclass(frozen=True)
class CachedCase:
    """A safetensors file. It is mapped for each use and then let go, so a dataset may exceed memory.

    A fine stage adds a file of its own, with the coarse stage's result and the locations that go with it.
    """

    path: Path
    previous_path: Path | None = None

    def save(self, arrays: Arrays) -> None:
        _save(self.path, **{name: array for name, array in arrays._asdict().items() if array is not None})

    def save_previous(self, previous: np.ndarray, locations: np.ndarray) -> None:
        assert self.previous_path
        _save(self.previous_path, guide=previous[None], locations=locations)

    def open(self) -> Arrays:
        files = (safetensors.torch.load_file(path) for path in (self.path, self.previous_path) if path)
        try:
            arrays = {name: tensor.numpy() for file in files for name, tensor in file.items()}
            return Arrays(previous=arrays.pop("guide", None), **arrays)
        except (OSError, SafetensorError) as error:
            raise AutosegError(
                f"The cached case {self.path} has gone or is damaged ({error}). The same command makes it again."
            ) from error

    @property
    def without_previous(self) -> "CachedCase":
        return CachedCase(self.path)

    @property
    def is_whole(self) -> bool:
        try:
            return bool(self.open())
        except AutosegError:
            return False


def _save(path: Path, **arrays: np.ndarray) -> None:
    write_bytes(path, safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()}))


def cached_cases(cache: Path, model: TrainingSpec, keys: Iterable[str]) -> list[CachedCase]:
    """Returns the cases' places in the cache. `keys` are the digests of the cases' files."""
    configuration = model.configuration
    resampling = (configuration.spacing, configuration.interpolation, configuration.recipe.soft_labels)
    extras: tuple[object, ...] = configuration.compartments, configuration.recipe.skeleton_labels
    if _keeps_body(model):
        extras += ("body",)
    if configuration.recipe.look_alikes:
        extras += ("look-alikes",)
    folder = cache / digest(_FORMAT_VERSION, model.labels, model.learnt, model.preparation, resampling, extras)
    return [CachedCase(folder / f"{key}.safetensors") for key in keys]


def _keeps_body(model: TrainingSpec) -> bool:
    masked = any(channel.normalisation == "masked_zscore" for channel in model.preparation.channels)
    return masked and model.configuration.recipe.conventions == "nnunet"


def fill(entry: CachedCase, case: Case, model: TrainingSpec) -> None:
    (scan, reference), learnt = load_case(case, model), model.learnt
    indices = learnt.to_indices(reference.mask, case.label)
    unknown = np.isin(learnt.mask_values[-learnt.outputs :], reference.unknown) if reference.unknown else None
    corrected = correct(scan, model.preparation)
    if model.preparation.mask:
        labelled = (indices > 0) & (indices <= len(learnt.values))
        if (lost := np.mean(~corrected.data[:, labelled].any(0)) if labelled.any() else 0) > _MOST_MASKED:
            raise AutosegError(
                f"The {model.preparation.mask} mask of {case.name} hides {lost:.0%} of its labels. Plan without --mask."
            )
    image, frame = preprocess(corrected, model.preparation, model.configuration)
    slices = reference.slices or _thin_slices(indices, frame, model)
    # The gaps are filled first, or else a thin slice would be outweighed by those beside it, and vanish.
    filled = slices.filled(indices) if slices else indices
    labels = frame.labels_in(filled)[: 3 if model.configuration.recipe.soft_labels else 1]
    tubular = [learnt.values.index(v) + 1 for v in model.configuration.recipe.skeleton_labels if v in learnt.values]
    skeleton = _skeleton(labels[0], tubular) if tubular else None
    body = None
    if _keeps_body(model):
        inside = ndimage.binary_fill_holes(corrected.data.any(0)) | (indices > 0)
        body = frame.labels_in(inside.view(np.uint8))[:1]
    if slices:
        _ignore_other_slices(labels, slices, frame, len(learnt.values) + 1)
    labelled = (labels[0] > 0) & (labels[0] <= len(learnt.values))
    roi = look_alikes(image.numpy(), labelled) if model.configuration.recipe.look_alikes else None
    locations, sparse = locations_in(labels, learnt, roi), np.ones(1, bool) if slices else None
    entry.save(Arrays(image.numpy(), labels, locations, unknown=unknown, skeleton=skeleton, body=body, sparse=sparse))


def _thin_slices(indices: np.ndarray, frame: Frame, model: TrainingSpec) -> Slices | None:
    """Returns the slices between those painted with the ignore label, if some are too thin to outlive resampling."""
    if model.learnt.ignore is None or model.configuration.recipe.conventions == "nnunet":
        return None
    counted = indices <= len(model.learnt.values)
    for axis, old, new in zip(frame.axis_order, frame.cropped_shape, frame.shape, strict=True):
        annotated = np.ravel(counted.any(axis=tuple({0, 1, 2} - {axis})))
        runs = np.diff(np.flatnonzero(np.diff(annotated, prepend=False, append=False)))[::2]
        if len(runs) and not annotated.all() and runs.min() < old / new:
            return Slices(axis, annotated)
    return None


def _ignore_other_slices(maps: np.ndarray, slices: Slices, frame: Frame, index: int) -> None:
    """Gives the ignore label's `index` to the resampled slices that neither hold an annotated one nor lie in one."""
    axis = frame.axis_order.index(slices.axis)
    maps_by_slice = np.moveaxis(maps, axis + 1, 0)
    old = np.moveaxis(frame.view(np.broadcast_to(slices.voxels, frame.scan_shape)), axis, 0)[:, 0, 0]
    kept = nearest(old, [len(maps_by_slice)])
    kept[nearest(np.arange(len(kept)), [len(old)])[old]] = True
    maps_by_slice[~kept] = 0
    maps_by_slice[~kept, 0] = index


def _skeleton(indices: np.ndarray, tubular: Sequence[int]) -> np.ndarray:
    """Returns the tubular labels' skeleton, thickened by a voxel. The loss takes what lies in each label."""
    lines = np.zeros(indices.shape, bool)
    for index in tubular:
        box = bounding_box(inside := indices == index)
        lines[box] |= skeleton_of(inside[box])
    return ndimage.binary_dilation(lines).view(np.uint8)[None]


def locations_in(maps: np.ndarray, labels: Labels, roi: np.ndarray | None = None) -> np.ndarray:
    """Returns voxels to aim patches at. Where only some background counts (ignore label, ROI), index 0 lists that."""
    first = maps[0].ravel()
    all_counts = labels.ignore is None and roi is None and first.max() <= len(labels.values)
    wanted = first > 0 if all_counts else first <= len(labels.values)
    voxels = np.flatnonzero(wanted if roi is None else wanted & roi.ravel())
    voxels = voxels[np.argsort(first[voxels], kind="stable")]
    rng = np.random.default_rng(0)
    groups = np.split(voxels, np.flatnonzero(np.diff(first[voxels])) + 1)
    kept = np.concatenate([rng.choice(g, min(len(g), _LOCATIONS_PER_LABEL), replace=False) for g in groups])
    return np.stack([first[kept], *np.unravel_index(kept, maps.shape[1:])], axis=1).astype(np.int32)
