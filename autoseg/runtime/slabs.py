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
from autoseg.runtime.convolutions import Convolution, channels_last, convolve, rows_of

_SLAB_BYTES = 2**23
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


class _Upsampling:
    """A transposed convolution and the convolution after it as one, which takes about half of their operations."""

    def __init__(self, up: Any, weight: Tensor, dtype: torch.dtype) -> None:
        ndim = weight.ndim - 2
        self._transposed = getattr(functional, f"conv_transpose{ndim}d")
        self._stride, self._padding = up.stride, [size // 2 for size in weight.shape[2:]]
        self._weight = channels_last(
            self._transposed(up.weight, weight.transpose(0, 1).flip(list(range(2, ndim + 2)))), dtype
        )
        # The bias between them adds a constant, which the norm removes, but for the edges, where taps are missing.
        constant = up.bias.view(1, -1, *[1] * ndim).expand(1, -1, *[2 * side + 1 for side in self._padding])
        edges = getattr(functional, f"conv{ndim}d")(constant, weight, padding=self._padding)
        self._edges = (edges - edges[(..., *(slice(side, side + 1) for side in self._padding))]).to(dtype)

    def __call__(self, x: Tensor, rows: slice) -> Tensor:
        step, halo = self._stride[0], math.ceil(self._padding[0] / self._stride[0])
        if rows.stop - rows.start == x.shape[2] * step:
            halo = 0
        coarse = rows_of(x, rows.start // step - halo, rows.stop // step + halo)
        y = self._transposed(
            coarse, self._weight, None, self._stride, [self._padding[0] + halo * step, *self._padding[1:]]
        )
        # Along each axis: the part of the slab that is near the first edge, inside, and near the last edge.
        sizes, offsets = [n * s for n, s in zip(x.shape[2:], self._stride, strict=True)], [rows.start, 0, 0]
        zones = [
            [slice(max(a - offset, 0), max(b - offset, 0)) for a, b in itertools.pairwise(cuts)]
            for size, side, offset in zip(sizes, self._padding, offsets, strict=False)
            for cuts in [(*range(side + 1), *range(size - side, size + 1))]
        ]
        for zone in np.ndindex(self._edges.shape[2:]):
            if list(zone) != self._padding:
                part = y[(..., *(axis[number] for axis, number in zip(zones, zone, strict=True)))]
                part.movedim(1, -1).add_(self._edges[(0, slice(None), *zone)])
        return y


class SlabUNet:
    """Computes what the U-Net does with its present weights, in that precision. Several may share a `recycler`."""

    @torch.inference_mode()
    def __init__(
        self, network: UNet, dtype: torch.dtype, recycler: Recycler, convolution: type[Convolution] = Convolution
    ) -> None:
        self._network, self._dtype, self._recycler = network, dtype, recycler
        self._convolutions: dict[ConvNorm, Convolution] = {}
        self._ups: dict[ConvNorm, _Upsampling] = {}
        weights = {layer: layer.conv.weight for layer in network.modules() if isinstance(layer, ConvNorm)}
        decoder: Any = network.decoder
        for up, stage in zip(decoder.transpconvs, decoder.stages, strict=True):
            upward, weights[stage.convs[0]] = stage.convs[0].conv.weight.chunk(2, 1)
            self._ups[stage.convs[0]] = _Upsampling(up, upward, dtype)
        for layer, weight in weights.items():
            kind = convolution if convolution.suits(weight, layer.conv.stride) else Convolution
            self._convolutions[layer] = kind(weight, layer.conv.stride, dtype)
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
                y.add_(self._ups[layer](below[samples], rows))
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
