"""A U-Net's forward pass on large tiles, arranged for a CPU.

Whole feature maps are far larger than its caches, and each new one costs page faults. So a layer works slab by slab,
takes the norm's statistics while a slab is still in the cache, and writes into memory that is used again.
"""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.networks.blocks import LEAK, ConvNorm, ResidualStack
from autoseg.networks.norm import EPS
from autoseg.networks.unet import UNet
from autoseg.runtime.convolutions import Convolution, channels_last, convolve
from autoseg.runtime.upsampling import Upsampling

_SLAB_BYTES = 2**24
_LINE = 64  # bytes of a cache line


class Recycler:
    """Hands out channels-last tensors, and takes back the memory of those that nothing refers to any more."""

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        block = free.pop() if free else np.empty(size + _LINE, np.uint8)
        lease = block[-block.ctypes.data % _LINE :][:size]
        weakref.finalize(lease, free.append, block)
        return torch.from_numpy(lease).view(dtype).view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


class SlabUNet:
    """Computes what the U-Net does with its present weights, in that precision. Several may share a `recycler`."""

    @torch.inference_mode()
    def __init__(
        self, network: UNet, dtype: torch.dtype, recycler: Recycler, convolution: type[Convolution] = Convolution
    ) -> None:
        self._network, self._dtype, self._recycler = network, dtype, recycler
        self._ups: dict[ConvNorm, Upsampling] = {}

        def build(weight: Tensor, stride: Sequence[int]) -> Convolution:
            return (convolution if convolution.suits(weight, stride) else Convolution)(weight, stride, dtype)

        weights = {layer: layer.conv.weight for layer in network.modules() if isinstance(layer, ConvNorm)}
        decoder: Any = network.decoder
        for up, stage, kernel in zip(decoder.transpconvs, decoder.stages, decoder.concatenating_kernels(), strict=True):
            upward, weights[stage.convs[0]] = kernel.chunk(2, 1)
            self._ups[stage.convs[0]] = Upsampling(up, upward, dtype, build)
        self._convolutions = {layer: build(weight, layer.conv.stride) for layer, weight in weights.items()}
        self._head = channels_last(decoder.seg_layers[-1].weight, dtype), decoder.seg_layers[-1].bias.to(dtype)

    @torch.inference_mode()
    def __call__(self, tiles: Tensor) -> Tensor:
        """Returns the logits, channels-last and in the network's precision."""
        encoder: Any = self._network.encoder
        x, skips = channels_last(tiles, self._dtype), []
        if encoder.stem is not None:
            x = self._stack(encoder.stem, x)
        for stage in encoder.stages:
            x = self._residual(stage, x) if isinstance(stage, ResidualStack) else self._stack(stage[0], x)
            skips.append(x)
        x = skips.pop()
        for stage in self._network.decoder.stages:
            x = self._stack(stage, skips.pop(), x)
        weight, bias = self._head
        ones = [1] * (x.ndim - 2)
        return self._fill(
            x, len(weight), ones, lambda n, rows: convolve(x[n, :, rows], weight, ones, [0] * len(ones), bias)
        )

    def _stack(self, stack: Any, x: Tensor, below: Tensor | None = None) -> Tensor:
        for layer in stack.convs:
            x, below = self._layer(layer, x, below), None
        return x

    def _residual(self, stack: Any, x: Tensor) -> Tensor:
        for block in stack.blocks:
            shortcut = x
            for part in block.skip:
                shortcut = self._layer(part, shortcut) if isinstance(part, ConvNorm) else self._pool(part, shortcut)
            x = self._layer(block.conv2, self._layer(block.conv1, x))
            functional.leaky_relu_(x.add_(shortcut), LEAK)
        return x

    def _pool(self, pool: Any, x: Tensor) -> Tensor:
        step = pool.stride[0]
        return self._fill(x, x.shape[1], pool.stride, lambda n, r: pool(x[n, :, r.start * step : r.stop * step]))

    def _layer(self, layer: ConvNorm, x: Tensor, below: Tensor | None = None) -> Tensor:
        convolution, channels, norm = self._convolutions[layer], layer.conv.out_channels, layer.norm
        moments: dict[int, list[tuple[slice, Tensor, Tensor]]] = defaultdict(list)
        unused = torch.zeros(2, channels)  # running statistics, which make the results single precision

        def slab(samples: slice, rows: slice) -> Tensor:
            y = convolution(x[samples], rows)
            if below is not None:
                self._ups[layer].add_to(y, below[samples], rows)
            for number, sample in enumerate(y.split(1), samples.start):
                moments[number].append((rows, *torch.batch_norm_update_stats(sample, unused[0], unused[1], 0.0)))
            return y

        unit = math.lcm(convolution.rows_at_once, 1 if below is None else x.shape[2] // below.shape[2])
        result = self._fill(x, channels, convolution.stride, slab, unit)
        for number, slabs in moments.items():
            places, means, variances = zip(*slabs, strict=True)
            weights = torch.tensor([(rows.stop - rows.start) / result.shape[2] for rows in places])
            mean = weights @ torch.stack(means)
            variance = weights @ (torch.stack(variances) + (torch.stack(means) - mean) ** 2)
            for rows in places:
                y = result[number : number + 1, :, rows]
                outputs = y, torch.empty(0), torch.empty(0)
                torch.native_batch_norm(y, norm.weight, norm.bias, mean, variance, False, 0.0, EPS, out=outputs)
                if layer.active:
                    functional.leaky_relu_(y, LEAK)
        return result

    def _fill(
        self, x: Tensor, channels: int, stride: Sequence[int], slab: Callable[[slice, slice], Tensor], unit: int = 1
    ) -> Tensor:
        """Builds a layer's output from `slab` of some samples and rows. A slab starts at a multiple of `unit`."""
        depth, *plane = (size // step for size, step in zip(x.shape[2:], stride, strict=True))
        row_bytes = max(channels, x.shape[1] * math.prod(stride) // 2) * math.prod(plane) * self._dtype.itemsize
        thickness = max(1, _SLAB_BYTES // (row_bytes * unit)) * unit
        if thickness >= depth:
            return slab(slice(0, len(x)), slice(0, depth))
        result = self._recycler.take((len(x), channels, depth, *plane), self._dtype)
        for number, start in itertools.product(range(len(x)), range(0, depth, thickness)):
            samples, rows = slice(number, number + 1), slice(start, min(start + thickness, depth))
            result[samples, :, rows] = slab(samples, rows)
        return result
