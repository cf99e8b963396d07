"""Changes of intensity. Each takes images (n, *axes) of one channel, and a parameter for each image."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.plans.configuration import Augmentation
from autoseg.runtime.devices import to_device


@dataclass(frozen=True)
class Change:
    """One kind of change, to some rows of a batch that is flattened over samples and channels."""

    name: str
    rows: np.ndarray
    parameters: np.ndarray
    seeds: np.ndarray  # a row's random fields are its own, whichever process has it

    def among(self, rows: range) -> "Change":
        kept = (self.rows >= rows.start) & (self.rows < rows.stop)
        return Change(self.name, self.rows[kept] - rows.start, self.parameters[kept], self.seeds[kept])


_Draw = Callable[[Callable[..., Tensor], Sequence[int]], Tensor]
_LINEAR = {2: "bilinear", 3: "trilinear"}
# In the order of application: the parameter's range, and the chance for each channel of a chosen sample.
_RANGES = {
    "noise": (0.0, 0.1, 1.0),
    "blur": (0.5, 1.0, 0.5),
    "brightness": (0.75, 1.25, 1.0),
    "contrast": (0.75, 1.25, 1.0),
    "low_resolution": (0.5, 1.0, 0.5),
    "inverted_gamma": (0.7, 1.5, 1.0),
    "gamma": (0.7, 1.5, 1.0),
    "tone": (0.0, 1.0, 1.0),
    "shading": (0.0, 0.4, 1.0),
}


def draw_changes(rng: np.random.Generator, augmentation: Augmentation, batch: int, channels: int) -> list[Change]:
    changes = []
    for name, (low, high, per_channel) in _RANGES.items():
        samples = rng.random((batch, 1)) < getattr(augmentation, name)
        rows = np.flatnonzero(samples & (rng.random((batch, channels)) < per_channel))
        parameters = rng.uniform(low, high, len(rows))
        if low < 1 < high:  # a factor lowers as often as it raises
            sides = rng.choice((low, high), len(rows))
            parameters = 1 + rng.random(len(rows)) * (sides - 1)
        if len(rows):
            changes.append(Change(name, rows, parameters, rng.integers(2**62, size=len(rows))))
    return changes


def apply_changes(images: Tensor, changes: list[Change], *, in_plane: bool, blur_per_axis: bool = False) -> Tensor:
    """Changes (batch, channel, *axes) in place. `blur_per_axis` draws a width for every axis, as nnU-Net does."""
    flat = images.flatten(0, 1)
    generator = torch.Generator(images.device)

    def draw(distribution: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        """Returns a random field for each row of the change at hand, from that row's seed."""
        generators = (generator.manual_seed(seed) for seed in change.seeds.tolist())
        return torch.stack([distribution(shape, generator=seeded, device=images.device) for seeded in generators])

    def blur_rows(x: Tensor, sigma: Tensor) -> Tensor:
        if not blur_per_axis:
            return blur(x, dict.fromkeys(_axes(x, in_plane), sigma))
        low, high, _ = _RANGES["blur"]
        sigmas = low + (high - low) * draw(torch.rand, (x.ndim - 1, *sigma.shape[1:]))
        return blur(x, dict(enumerate(sigmas.unbind(1), 1)))

    functions: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "noise": lambda x, sigma: x + sigma * draw(torch.randn, x.shape[1:]),
        "blur": blur_rows,
        "brightness": torch.mul,
        "contrast": contrast,
        "low_resolution": lambda x, _: low_resolution(x, change.parameters.tolist(), in_plane=in_plane),
        "inverted_gamma": lambda x, power: -gamma(-x, power),
        "gamma": gamma,
        "tone": lambda x, strength: tone(x, strength, draw),
        "shading": lambda x, strength: bias_field(x, strength, draw),
    }
    for change in changes:
        rows = to_device(change.rows, images.device)
        parameters = to_device(change.parameters.astype(np.float32), images.device).view(-1, *[1] * (flat.ndim - 1))
        flat[rows] = functions[change.name](flat[rows], parameters)
    return flat.view_as(images)


def _axes(images: Tensor, in_plane: bool = False) -> list[int]:
    return list(range(images.ndim - 2 if in_plane else 1, images.ndim))


def blur(images: Tensor, sigmas: dict[int, Tensor]) -> Tensor:
    """Applies a Gaussian along each of those axes, of that width in voxels."""
    radius = 3
    offsets = torch.arange(-radius, radius + 1, device=images.device).view(-1, *[1] * images.ndim)
    for axis, sigma in sigmas.items():
        size = images.shape[axis]
        places = torch.arange(-radius, size + radius, device=images.device).clamp(0, size - 1)
        padded, images = images.index_select(axis, places), torch.zeros_like(images)
        for start, tap in enumerate((-0.5 * (offsets / sigma) ** 2).softmax(0)):
            images.addcmul_(padded.narrow(axis, start, size), tap)
    return images


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    """Stretches about the mean, within the range that the image had."""
    axes = _axes(images)
    mean = images.mean(axes, keepdim=True)
    return ((images - mean) * factor + mean).clamp(images.amin(axes, True), images.amax(axes, True))


def low_resolution(images: Tensor, factors: Sequence[float], *, in_plane: bool) -> Tensor:
    shape, axes = images.shape[1:], _axes(images, in_plane)
    results = []
    for image, factor in zip(images, factors, strict=True):
        small = [math.ceil(n * factor) if axis in axes else n for axis, n in enumerate(shape, 1)]
        coarse = functional.interpolate(image[None, None], small, mode="nearest-exact")
        results.append(functional.interpolate(coarse, shape, mode=_LINEAR[len(shape)])[0, 0])
    return torch.stack(results)


def gamma(images: Tensor, power: Tensor) -> Tensor:
    """Bends the intensities, and restores their mean and deviation."""
    axes = _axes(images)
    low = images.amin(axes, True)
    bent = ((images - low) / (images.amax(axes, True) - low).clamp(min=1e-7)) ** power
    (std, mean), (bent_std, bent_mean) = (_moments(x) for x in (images, bent))
    return (bent - bent_mean) * (std / bent_std.clamp(min=1e-7)) + mean


def tone(images: Tensor, strength: Tensor, draw: _Draw) -> Tensor:
    """Brightens some intensities and darkens others, as sequences and diseases do to tissues in MR.

    A sine is added to the identity. Up to a strength of 1 the curve keeps the intensities' order.
    """
    std, mean = _moments(images)
    pace, phase = draw(torch.rand, (2, *strength.shape[1:])).unbind(1)
    frequency = (1 + 3 * pace) / std.clamp(min=1e-7)
    return images + strength / frequency * torch.sin(frequency * (images - mean) + 2 * math.pi * phase)


def bias_field(images: Tensor, strength: Tensor, draw: _Draw) -> Tensor:
    """Multiplies by a smooth field, as a coil or a lamp does. `strength` is the deviation of its logarithm."""
    shape, low = images.shape[1:], images.amin(_axes(images), True)
    counts = [3 if size > 3 else 1 for size in shape]
    knots = draw(torch.randn, (1, *counts))
    field = functional.interpolate(knots, shape, mode=_LINEAR[len(shape)], align_corners=True)[:, 0]
    return low + (images - low) * (strength * field).exp()


def _moments(images: Tensor) -> tuple[Tensor, Tensor]:
    axes = _axes(images)
    mean = images.mean(axes, keepdim=True)
    return (images - mean).square().mean(axes, keepdim=True).sqrt(), mean
