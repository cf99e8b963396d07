"""Instance normalisation that stays channels-last, and batch normalisation in its place."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

EPS = 1e-5
_LEAST_MOMENTUM, _MOST_MOMENTUM = 0.02, 0.4  # of batch norm's running statistics
_FEW_VOXELS = 1024  # below which torch's group norm takes a far slower path
_MANY_VALUES = 2**20  # of a sample, from which a GPU's kernels outlast their launches
_BATCH_NORM_BACKWARD = torch.ops.aten.native_batch_norm_backward


class InstanceNorm(nn.Module):
    """The same function and parameters as torch's affine InstanceNorm, for any number of axes."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu and torch.compiler.is_compiling():  # first, as torch 2.11 takes compiling for exporting
            return _spelt_out(x, self.weight, self.bias)
        if torch.compiler.is_exporting():
            return functional.instance_norm(x, weight=self.weight, bias=self.bias, eps=EPS)
        if x.is_cpu and len(x) == 1:  # torch's own misreads the channels-last gradient of a single sample
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        if x.is_cpu and x.movedim(1, -1).is_contiguous():
            normalise = _as_one_sample if math.prod(x.shape[2:]) < _FEW_VOXELS else _ChannelsLast.apply
            return normalise(x, self.weight, self.bias)
        if x.is_cuda and x.movedim(1, -1).is_contiguous() and (len(x) <= 2 or x[0].numel() >= _MANY_VALUES):
            return _sample_by_sample(x, self.weight, self.bias)
        return functional.instance_norm(x, weight=self.weight, bias=self.bias, eps=EPS)


def use_batch_norm(network: nn.Module, ndim: int) -> None:
    """Replaces each instance norm, under the same name."""
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, InstanceNorm):
                setattr(module, name, getattr(nn, f"BatchNorm{ndim}d")(len(child.weight), EPS, _LEAST_MOMENTUM))


def pace_batch_norms(network: nn.Module, rate_factor: float) -> None:
    """Lets the running statistics keep up while the weights move fast, and average many batches once they settle."""
    for module in network.modules():
        if hasattr(module, "running_mean"):
            vars(module)["momentum"] = max(_LEAST_MOMENTUM, _MOST_MOMENTUM * rate_factor)


def _spelt_out(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """In this form torch.compile fuses it with the activation, in any layout."""
    single, ones = x.float(), [1] * (x.ndim - 2)
    variance, mean = torch.var_mean(single, list(range(2, x.ndim)), keepdim=True, correction=0)
    return ((single - mean) * (torch.rsqrt(variance + EPS) * weight.view(-1, *ones)) + bias.view(-1, *ones)).to(x.dtype)


def _sample_by_sample(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Applies batch norm to each. On CUDA torch's instance norm copies to channels-first, and uses few of the cores."""
    return torch.cat([torch.native_batch_norm(one, weight, bias, None, None, True, 0, EPS)[0] for one in x.split(1)])


def _as_one_sample(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Applies batch norm, with each sample's channels as channels of their own."""
    batch, channels, *shape = x.shape
    rows = x.flatten(2).permute(2, 0, 1).flatten(1).contiguous()
    rows = torch.native_batch_norm(rows, weight.repeat(batch), bias.repeat(batch), None, None, True, 0, EPS)[0]
    return rows.view(*shape, batch, channels).movedim(-2, 0).contiguous().movedim(-1, 1)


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

        def spread(per_channel: Tensor) -> Tensor:
            return per_channel.repeat(1, fold)

        # Batch norm's backward pass gives a sample's two sums in one sweep, with no map in between.
        ones, wanted = weight.new_ones(fold * channels), [False, True, True]
        mean, scale = mean.to(weight.dtype), scale.to(weight.dtype)
        sums = [
            torch.stack(_BATCH_NORM_BACKWARD(*maps, ones, None, None, centre, factor, True, EPS, wanted)[1:])
            for *maps, centre, factor in zip(grads.contiguous(), xs, spread(mean), spread(scale), strict=True)
        ]
        weight_grad, bias_grad = torch.stack(sums, 1).view(2, batch, fold, channels).sum(2)
        gain = weight * scale
        slope = -gain * scale * weight_grad / voxels
        offset = -gain * bias_grad / voxels - slope * mean
        offset, slope, gain = (spread(term).to(x.dtype)[:, None] for term in (offset, slope, gain))
        x_grad = torch.addcmul(offset, xs, slope).addcmul_(grads, gain)
        return x_grad.view(batch, *shape, channels).movedim(-1, 1), weight_grad.sum(0), bias_grad.sum(0)
