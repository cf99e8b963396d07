"""The parts that U-Nets are made of. Attribute names are those in nnU-Net's checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from autoseg.networks.convolution import convolve
from autoseg.networks.norm import InstanceNorm

LEAK = 0.01
Sizes = Sequence[int]


def convolution(ndim: int) -> Any:
    return getattr(nn, f"Conv{ndim}d")


def normalised(conv: nn.Module, width: int, ndim: int, activation: nn.Module) -> nn.Module:
    """Adds batch norm, which unlike instance norm lets a voxel's output depend only on what lies near it."""
    return nn.Sequential(conv, getattr(nn, f"BatchNorm{ndim}d")(width), activation)


class ConvNorm(nn.Module):
    """Convolution, instance norm and, if `active`, leaky ReLU."""

    def __init__(
        self, inputs: int, outputs: int, kernel: Sizes, stride: Sizes, *, active: bool = True, bias: bool = True
    ) -> None:
        super().__init__()
        padding = [size // 2 for size in kernel]
        self.conv = convolution(len(kernel))(inputs, outputs, kernel, stride, padding, bias=bias)
        self.norm = InstanceNorm(outputs)
        self.active = active
        if bias:
            # The norm subtracts it again, so it is neither added nor trained. nnU-Net's weights hold one.
            self.conv.bias.requires_grad_(False)

    def forward(self, *parts: Tensor) -> Tensor:
        """Several parts count as one input, joined along the channels."""
        x = self.norm(convolve(parts, self.conv.weight, self.conv.stride, training=self.training))
        return functional.leaky_relu_(x, LEAK) if self.active else x


class ConvStack(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: Sizes, stride: Sizes, count: int) -> None:
        super().__init__()
        rest = (ConvNorm(outputs, outputs, kernel, [1] * len(kernel)) for _ in range(count - 1))
        self.convs = nn.ModuleList([ConvNorm(inputs, outputs, kernel, stride), *rest])

    def forward(self, *parts: Tensor) -> Tensor:
        for conv in self.convs:
            parts = (conv(*parts),)
        return parts[0]


class _Pool(nn.Module):
    """Average pooling in single precision, as a CPU has no 3D kernel for any other."""

    def __init__(self, stride: Sizes) -> None:
        super().__init__()
        self.stride = tuple(stride)

    def forward(self, x: Tensor) -> Tensor:
        return average_pool(x.float(), self.stride).to(x.dtype)


def average_pool(x: Tensor, stride: Sizes) -> Tensor:
    return getattr(functional, f"avg_pool{len(stride)}d")(x, tuple(stride))


class ResidualBlock(nn.Module):
    """Two convolutions beside a shortcut that pools and projects where it must (ResNet-D)."""

    def __init__(self, inputs: int, outputs: int, kernel: Sizes, stride: Sizes) -> None:
        super().__init__()
        ones = [1] * len(kernel)
        self.conv1 = ConvNorm(inputs, outputs, kernel, stride)
        self.conv2 = ConvNorm(outputs, outputs, kernel, ones, active=False)
        self.skip = nn.Sequential()
        if math.prod(stride) > 1:
            self.skip.append(_Pool(stride))
        if inputs != outputs:
            self.skip.append(ConvNorm(inputs, outputs, ones, ones, active=False, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu_(self.conv2(self.conv1(x)) + self.skip(x), LEAK)


class ResidualStack(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: Sizes, stride: Sizes, count: int) -> None:
        super().__init__()
        rest = (ResidualBlock(outputs, outputs, kernel, [1] * len(kernel)) for _ in range(count - 1))
        self.blocks = nn.Sequential(ResidualBlock(inputs, outputs, kernel, stride), *rest)

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x)
