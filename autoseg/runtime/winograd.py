"""The convolution of networks/winograd.py for the slabs: any run of rows, with its kernels transformed once.

It amplifies rounding errors to about 1e-5, so it is for single precision only.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autoseg.networks.winograd import matrices
from autoseg.runtime.convolutions import Convolution, channels_last, convolve

_ROWS = 8
_INPUT, _KERNEL, _OUTPUT = matrices(_ROWS)
_CHANNELS = range(16, 257)  # fewer leave little to save, and more are too few voxels for the weights' memory


class WinogradConvolution(Convolution):
    rows_at_once = _ROWS

    def _take(self, weight: Tensor, dtype: torch.dtype) -> None:
        super()._take(weight, dtype)
        self._kernels = [channels_last(kernel, dtype) for kernel in torch.einsum("pz,oizyx->poiyx", _KERNEL, weight)]

    @staticmethod
    def suits(weight: Tensor, stride: Sequence[int]) -> bool:
        return weight.shape[2:] == (3, 3, 3) and set(stride) == {1} and weight.shape[1] in _CHANNELS

    def __call__(self, x: Tensor, rows: slice) -> Tensor:
        count, (samples, channels, depth, *plane) = rows.stop - rows.start, x.shape
        if count <= _ROWS // 2:
            return super().__call__(x, rows)
        blocks, slices = math.ceil(count / _ROWS), x.movedim(1, -1).flatten(2)
        transformed = x.new_empty(_ROWS + 2, samples, blocks, slices.shape[2])
        for sample, block in np.ndindex(samples, blocks):
            start = rows.start + block * _ROWS - 1
            first, last = max(start, 0), min(start + _ROWS + 2, depth)  # the rows beyond are zeros
            torch.mm(
                _INPUT[:, first - start : last - start], slices[sample, first:last], out=transformed[:, sample, block]
            )
        products = [
            convolve(planes.view(-1, *plane, channels).movedim(-1, 1), kernel, (1, 1), (1, 1)).movedim(1, -1)
            for planes, kernel in zip(transformed, self._kernels, strict=True)
        ]
        y = _OUTPUT.T @ torch.stack(products, 1).flatten(2)
        return y.view(samples, blocks * _ROWS, *plane, -1)[:, :count].contiguous().movedim(-1, 1)
