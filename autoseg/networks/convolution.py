"""Convolutions, each computed in the way that is quickest for a training step on a CPU, and plainly elsewhere."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autoseg.networks import winograd


def _trains_on_cpu(x: Tensor) -> bool:
    channels_last = x.movedim(1, -1).is_contiguous()
    return x.is_cpu and x.requires_grad and channels_last and not torch.compiler.is_compiling()


def convolve(parts: Sequence[Tensor], weight: Tensor, stride: Sequence[int], *, training: bool = True) -> Tensor:
    """Returns the padded convolution of the parts, as if joined along the channels, without the copy that takes."""
    quick = training and _trains_on_cpu(parts[0])
    if quick and (tile := winograd.tile_for(parts[0], weight, stride)):
        return winograd.convolve(parts, weight, tile)
    weights = weight.split([part.shape[1] for part in parts], 1) if len(parts) > 1 else [weight]
    return reduce(Tensor.add_, (_convolve(*pair, stride, quick=quick) for pair in zip(parts, weights, strict=True)))


def _convolve(x: Tensor, weight: Tensor, stride: Sequence[int], *, quick: bool) -> Tensor:
    if x.device.type == "mps":  # which ignores a weight's strides (pytorch issues 192212 and 195008)
        weight = weight.contiguous()
    padding = [size // 2 for size in weight.shape[2:]]
    if quick and x.ndim == 5 and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        return _GradientBySlices.apply(x, weight, stride, padding)
    return getattr(functional, f"conv{x.ndim - 2}d")(x, weight, None, stride, padding)


class _GradientBySlices(torch.autograd.Function):
    """A 3D convolution whose kernel's gradient is taken plane by plane, which oneDNN does two to three times faster."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        return functional.conv3d(x, weight, None, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, weight), (stride, padding) = ctx.saved_tensors, ctx.geometry

        def gradients(grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
            n = x.ndim - 2
            return torch.ops.aten.convolution_backward(
                grad, x, weight, None, stride[-n:], padding[-n:], [1] * n, False, [0] * n, 1, [*wanted, False]
            )

        def as_images(slices: Tensor) -> Tensor:
            return slices.movedim(1, -1).flatten(0, 1).contiguous().movedim(-1, 1)

        weight_grad = torch.zeros_like(weight)
        for tap in range(weight.shape[2]):
            first = max(0, -((tap - padding[0]) // stride[0]))  # the first output whose input lies inside
            inputs = x[:, :, first * stride[0] + tap - padding[0] :: stride[0]][:, :, : grad.shape[2] - first]
            if count := inputs.shape[2]:
                pair = as_images(grad[:, :, first : first + count]), as_images(inputs)
                weight_grad[:, :, tap] = gradients(*pair, weight[:, :, tap], [False, True])[1]
        return gradients(grad, x, weight, [True, False])[0], weight_grad, None, None


def upsample(x: Tensor, up: Any) -> Tensor:
    """Applies a transposed convolution. oneDNN takes three times as long over its bias's gradient as over the rest."""
    if not _trains_on_cpu(x):
        return up(x)
    y = getattr(functional, f"conv_transpose{x.ndim - 2}d")(x, up.weight, None, up.stride).movedim(1, -1)
    # Whole lines at a time, as a voxel's few channels would not fill the vector units.
    return (y.flatten(-2) + up.bias.repeat(y.shape[-2]).to(y.dtype)).view_as(y).movedim(-1, 1)


def project(x: Tensor, head: Any) -> Tensor:
    """Applies a convolution of size 1. As a matrix product it gives the classes apart, as the loss wants them."""
    if not _trains_on_cpu(x):
        return head(x)
    logits = torch.addmm(head.bias[:, None], head.weight.flatten(1), x.movedim(1, -1).flatten(0, -2).T)
    return logits.view(-1, len(x), *x.shape[2:]).transpose(0, 1)
