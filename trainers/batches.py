"""Crops turned into augmented batches on the training device, without making the host wait for it."""

from torch import Tensor

from autoseg.plans.model import TrainingSpec
from autoseg.runtime.devices import to_device
from autoseg.trainers import spatial
from autoseg.trainers.handovers import training_for
from autoseg.trainers.intensity import apply_changes
from autoseg.trainers.loss import Batch
from autoseg.trainers.sampling import Crops


def augment(crops: Crops, model: TrainingSpec, device: str) -> Batch:
    labels, configuration = model.learnt, model.configuration
    knots = None if crops.knots is None else to_device(crops.knots, device)
    grid = spatial.sampling_grid(to_device(crops.affines, device), configuration.patch_size, knots)
    images, maps = spatial.warp(to_device(crops.images, device), grid), to_device(crops.labels, device)
    body = None if crops.bodies is None else spatial.warp(to_device(crops.bodies, device).float(), grid) >= 0.5
    if configuration.is_split:
        images[:, :-1] = _change_intensities(images[:, :-1].contiguous(), body, crops, model)
    else:
        images = _change_intensities(images, body, crops, model)

    ignores = labels.ignore is not None or crops.has_sparse_cases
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
    batch = Batch(images, targets, loss_mask, crops.view, crops.seed, unknown, skeletons, crops.label_extent)
    if crops.previous is None:
        return batch
    previous = spatial.warp_nearest(to_device(crops.previous, device), grid)
    return training_for(configuration).attach(batch, previous, labels)


def _change_intensities(images: Tensor, body: Tensor | None, crops: Crops, model: TrainingSpec) -> Tensor:
    """Channels that were normalised within a mask stay 0 outside `body`, or else wherever they were 0."""
    channels, shape = model.preparation.channels, images.shape
    in_plane = model.configuration.recipe.augmentation.in_plane
    if len(model.configuration.method.neighbours) > 1:  # adjacent slices are one image, and change alike
        images, in_plane = images.unflatten(1, (len(channels), -1)), True
        body = None if body is None else body[:, None]
    masks = {
        number: images[:, number] != 0 if body is None else body[:, 0]
        for number, channel in enumerate(channels)
        if channel.normalisation == "masked_zscore"
    }
    blur_per_axis = model.configuration.recipe.conventions == "nnunet" and images.shape == shape
    images = apply_changes(images, crops.changes, in_plane=in_plane, blur_per_axis=blur_per_axis)
    for number, mask in masks.items():
        images[:, number] *= mask
    return images.reshape(shape)
