"""Uception (Sanches et al. 2019): a U-Net of inception blocks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.networks.backbone import Backbone
from autoseg.networks.blocks import ConvNorm, Sizes
from autoseg.networks.unet import Decoder
from autoseg.plans.network import Network


class Inception(nn.Module):
    """One convolution of size 1 feeds three branches: itself, the stage's kernel, and one that is 2 wider."""

    def __init__(self, inputs: int, outputs: int, kernel: Sizes) -> None:
        super().__init__()
        ones, quarter = [1] * len(kernel), max(outputs // 4, 1)
        self._widths = [quarter, outputs - 2 * quarter, quarter]
        self.narrow = ConvNorm(inputs, outputs, ones, ones)
        self.near = ConvNorm(self._widths[1], self._widths[1], kernel, ones)
        self.far = ConvNorm(quarter, quarter, [size + 2 if size > 1 else 1 for size in kernel], ones)

    def forward(self, *parts: Tensor) -> Tensor:
        same, near, far = self.narrow(*parts).split(self._widths, 1)
        return torch.cat([same, self.near(near), self.far(far)], 1)


class InceptionStack(nn.Module):
    """With a stride it first reduces: by a strided convolution beside max pooling."""

    def __init__(self, inputs: int, outputs: int, kernel: Sizes, stride: Sizes, count: int) -> None:
        super().__init__()
        self._stride = tuple(stride)
        self.reduce = ConvNorm(inputs, inputs, kernel, stride) if math.prod(stride) > 1 else None
        widths = [inputs * (2 if self.reduce else 1)] + [outputs] * (count - 1)
        self.blocks = nn.ModuleList(Inception(width, outputs, kernel) for width in widths)

    def forward(self, *parts: Tensor) -> Tensor:
        if self.reduce:
            parts = self.reduce(*parts), getattr(functional, f"max_pool{len(self._stride)}d")(parts[0], self._stride)
        for block in self.blocks:
            parts = (block(*parts),)
        return parts[0]


class Uception(Backbone):
    def __init__(self, spec: Network, inputs: int, outputs: int) -> None:
        super().__init__()
        first = spec.features_per_stage[0]
        self.stem = ConvNorm(inputs, first, spec.kernel_sizes[0], spec.strides[0])
        self.stages = nn.ModuleList(InceptionStack(*stage) for stage in spec.encoder_stages(first))
        self.dropout, self.decoder = nn.Dropout(spec.dropout), Decoder(spec, outputs, InceptionStack)

    def forward(self, x: Tensor, levels: int = 1) -> list[Tensor]:
        x = self.stem(x)
        skips = [x := stage(x) for stage in self.stages]
        return self.decoder([*skips[:-2], *map(self.dropout, skips[-2:])], levels)
