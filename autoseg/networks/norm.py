"""Instance normalisation that stays channels-last on a CPU."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

EPS = 1e-5


class InstanceNorm(nn.Module):
    """The same function and parameters as torch's affine InstanceNorm, for any number of axes."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return functional.instance_norm(x, weight=self.weight, bias=self.bias, eps=EPS)
        if x.is_cpu and len(x) == 1:  # torch's own misreads the channels-last gradient of a single sample
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        if x.is_cpu and x.movedim(1, -1).is_contiguous():
            return _ChannelsLast.apply(x, self.weight, self.bias)
        return functional.instance_norm(x, weight=self.weight, bias=self.bias, eps=EPS)


class _ChannelsLast(torch.autograd.Function):
    """torch's instance norm copies to channels-first and back. Its group norm does not, but is slow backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        batch, channels, *shape = x.shape
        y, mean, scale = torch.native_group_norm(x, weight, bias, batch, channels, math.prod(shape), channels, EPS)
        ctx.save_for_backward(x, weight, mean, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, mean, scale = ctx.saved_tensors
        batch, channels, *shape = x.shape
        voxels = math.prod(shape)
        # Several voxels to a row, since a row of 8 or 16 channels is too short to keep vector units busy.
        fold = math.gcd(voxels, 32)
        xs, grads = (t.movedim(1, -1).reshape(batch, -1, fold * channels) for t in (x, grad))

        def total(rows: Tensor) -> Tensor:
            return rows.sum(1).view(batch, fold, channels).sum(1, dtype=weight.dtype)

        def spread(per_channel: Tensor) -> Tensor:
            return per_channel.to(x.dtype).repeat(1, fold)[:, None]

        centred = xs - spread(mean)
        bias_grad = total(grads)
        weight_grad = total(grads * centred) * scale
        gain = weight * scale
        x_grad = centred.mul_(spread(-gain * scale * weight_grad / voxels))
        x_grad.add_(spread(-gain * bias_grad / voxels)).addcmul_(grads, spread(gain))
        return x_grad.view(batch, *shape, channels).movedim(-1, 1), weight_grad.sum(0), bias_grad.sum(0)
