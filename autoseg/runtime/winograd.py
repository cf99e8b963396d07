"""Winograd's minimal filtering (Lavin and Gray, CVPR 2016) along the first axis of a 3D convolution.

Eight rows take ten 2D convolutions in place of 24. Along that axis alone the transforms are products of a small matrix
with whole slices, which cost little. They amplify rounding errors to about 1e-5, so this is for single precision only.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autoseg.runtime.convolutions import Convolution, channels_last, convolve

_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 3 / 4, -3 / 4)  # at which the polynomials are evaluated, beside infinity
_ROWS = len(_POINTS) - 1
_CHANNELS = range(16, 257)  # fewer leave little to save, and more are too few voxels for the weights' memory


def _evaluation(terms: int) -> np.ndarray:
    """Returns the matrix from a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT, _KERNEL, _OUTPUT = (
    torch.tensor(matrix.tolist())
    for matrix in (np.linalg.inv(_evaluation(_ROWS + 2)).T, _evaluation(3), _evaluation(_ROWS).T)
)


class WinogradConvolution(Convolution):
    rows_at_once = _ROWS

    def __init__(self, weight: Tensor, stride: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(weight, stride, dtype)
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
        y = _OUTPUT @ torch.stack(products, 1).flatten(2)
        return y.view(samples, blocks * _ROWS, *plane, -1)[:, :count].contiguous().movedim(-1, 1)
