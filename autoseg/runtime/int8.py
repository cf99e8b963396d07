"""Convolutions in 8-bit integers, which need no calibration.

Weights have a scale for each output channel. Activations take theirs from the range of the slab at hand, so nothing is
ever clipped. The norms, the first layer and the last stay in floating point.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autoseg.runtime.convolutions import Convolution

_WEIGHT_LEVELS, _ACTIVATION_LEVELS = 127, 253  # the latter leaves room to round the zero point and the values
_LEAST_CHANNELS = 32  # with fewer, quantising costs more than it saves


class Int8Convolution(Convolution):
    rows_at_once = 4  # the rows around a slab are quantised again for the next

    def _take(self, weight: Tensor, dtype: torch.dtype) -> None:
        kernels, ndim = weight.flatten(1), len(self.stride)
        self._scales = kernels.abs().amax(1).clamp_(min=1e-12) / _WEIGHT_LEVELS
        levels = (kernels / self._scales[:, None]).round_()
        self._sums, self._zero_points = levels.sum(1) * self._scales, torch.zeros(len(weight), dtype=torch.int64)
        self._geometry = self.stride, [0] * ndim, [1] * ndim, 1  # no padding, dilation or groups
        self._packed = torch.ops.onednn.qconv_prepack(
            levels.to(torch.int8).view(weight.shape), self._scales, 1.0, 0, *self._geometry, None
        )

    @staticmethod
    def suits(weight: Tensor, stride: Sequence[int]) -> bool:
        return weight.shape[1] >= _LEAST_CHANNELS and weight[0, 0].numel() > 1

    def __call__(self, x: Tensor, rows: slice) -> Tensor:
        """Quantises each sample apart, so that a tile's result does not depend on its batch."""
        results = [self._convolve(sample, rows) for sample in x.split(1)]
        return torch.cat(results) if len(results) > 1 else results[0]

    def _convolve(self, x: Tensor, rows: slice) -> Tensor:
        start, stop = self.reach(rows)
        values = x[:, :, max(start, 0) : stop].movedim(1, -1)
        low, high = map(float, values.aminmax())
        scale = max(max(high, 0) - min(low, 0), 1e-12) / _ACTIVATION_LEVELS
        zero = round(-min(low, 0) / scale) if math.isfinite(scale) else 0  # then the bias, and so the result, is NaN
        # Padding with the zero point here, and taking it off again as a bias, is quicker than oneDNN's own way.
        plane = list(zip(x.shape[3:], self.padding[1:], strict=True))
        shape = 1, stop - start, *(size + 2 * side for size, side in plane), x.shape[1]
        levels, first = torch.full(shape, zero, dtype=torch.uint8), max(-start, 0)
        inner = slice(first, first + values.shape[1]), *(slice(side, side + size) for size, side in plane)
        # The casts cut off the fraction. torch has vector code for them by way of int16.
        levels[(slice(None), *inner)] = torch.add(x.new_tensor(zero + 0.5), values, alpha=1 / scale).to(torch.int16)
        weights = self._packed, self._scales, self._zero_points, self._sums * (-zero * scale)
        return torch.ops.onednn.qconv_pointwise(
            levels.movedim(-1, 1), scale, 0, *weights, *self._geometry, 1.0, 0, x.dtype, "none", [], ""
        )
