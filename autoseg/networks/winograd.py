"""3D convolution in under half the multiplications, by Winograd's minimal filtering across the slices.

The method is that of Lavin and Gray (2016). Every `tile` slices become `tile + 2` mixtures of slices, each mixture is
convolved in its own plane, and the results are mixed back. Along one axis the mixing is a cheap matrix product, and it
leaves the library planar convolutions, whose kernel gradients it computes faster than those of volumes.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_TILES = (8, 6, 5, 4, 3, 2)  # larger ones save more, and lose precision
_LEAST_CHANNELS = 8  # with fewer, mixing costs what it saves
_LEAST_VOXELS = 1000  # in a batch. With fewer, the extra calls do.
_MOST_THREADS = 8  # mixing is bound by memory, which more cores do not speed up


def tile_for(x: Tensor, weight: Tensor, stride: Sequence[int]) -> int | None:
    """Returns the tile, if the convolution gains: it is in single precision, and large enough."""
    single = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    large = x.shape[1] >= _LEAST_CHANNELS and x.numel() >= _LEAST_VOXELS * x.shape[1]
    fits = weight.ndim == 5 and weight.shape[2] == 3 and set(stride) == {1}
    if not (single and large and fits) or torch.get_num_threads() > _MOST_THREADS:
        return None
    return next((tile for tile in _TILES if x.shape[2] % tile == 0), None)


def convolve(parts: Sequence[Tensor], weight: Tensor, tile: int) -> Tensor:
    """Returns the padded convolution of the parts, joined along their channels. The result is channels-last."""
    of_input, of_kernel, of_output = matrices(tile)
    batch, _, depth, *plane = parts[0].shape
    kernels = torch.tensordot(of_kernel, weight.movedim(1, -1), ([1], [1])).movedim(-1, 2)
    padding = [size // 2 for size in weight.shape[3:]]
    results: list[Tensor] = []
    for part, part_kernels in zip(parts, kernels.split([part.shape[1] for part in parts], 2), strict=True):
        mixtures = _Mix.apply(part.movedim(1, -1).reshape(batch, depth, -1), of_input, tile)
        images = mixtures.view(tile + 2, -1, *plane, part.shape[1]).unbind()
        convolved = [
            functional.conv2d(image.movedim(-1, 1), kernel, padding=padding)
            for image, kernel in zip(images, part_kernels.unbind(), strict=True)
        ]
        results = list(map(Tensor.add_, results, convolved)) if results else convolved
    stacked = torch.stack([result.movedim(1, -1) for result in results]).view(tile + 2, batch, depth // tile, -1)
    return _Unmix.apply(stacked, of_output, tile).view(batch, depth, *plane, -1).movedim(-1, 1)


@cache
def matrices(tile: int) -> tuple[Tensor, ...]:
    """Returns the Toom-Cook matrices for the input, the kernel and the output, each with a row for each mixture."""
    # Where the polynomials are evaluated. With infinity they lie evenly on a circle, which keeps rounding small.
    points = np.tan(np.pi * (np.arange(1, tile + 2) / (tile + 2) - 0.5))

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    arrays = np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile)
    return tuple(torch.tensor(matrix, dtype=torch.float32).contiguous() for matrix in arrays)


def _windows(matrix: Tensor, tile: int, depth: int) -> list[tuple[slice, Tensor]]:
    """Returns each tile's slices with their columns of the matrix. Those beyond the edge are zero, and left out."""
    halo, windows = (matrix.shape[1] - tile) // 2, []
    for start in range(-halo, depth - halo, tile):
        low, high = max(start, 0), min(start + matrix.shape[1], depth)
        windows.append((slice(low, high), matrix[:, low - start : high - start]))
    return windows


class _Mix(torch.autograd.Function):
    """From (batch, depth, values) to (mixture, batch, tile, values)."""

    @staticmethod
    def forward(ctx: Any, slices: Tensor, matrix: Tensor, tile: int) -> Tensor:
        ctx.arguments = matrix, tile
        batch, depth, values = slices.shape
        mixtures = slices.new_empty(len(matrix), batch, depth // tile, values)
        for number, (window, columns) in enumerate(_windows(matrix, tile, depth)):
            torch.bmm(columns.expand(batch, -1, -1), slices[:, window], out=mixtures[:, :, number].transpose(0, 1))
        return mixtures

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Unmix.apply(grad, *ctx.arguments), None, None


class _Unmix(torch.autograd.Function):
    """The transpose of `_Mix`."""

    @staticmethod
    def forward(ctx: Any, mixtures: Tensor, matrix: Tensor, tile: int) -> Tensor:
        ctx.arguments = matrix, tile
        _, batch, tiles, values = mixtures.shape
        overlap = matrix.shape[1] > tile
        slices = (mixtures.new_zeros if overlap else mixtures.new_empty)(batch, tiles * tile, values)
        for number, (window, columns) in enumerate(_windows(matrix, tile, tiles * tile)):
            source = mixtures[:, :, number].transpose(0, 1)
            slices[:, window].baddbmm_(columns.T.expand(batch, -1, -1), source, beta=1 if overlap else 0)
        return slices

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Mix.apply(grad.contiguous(), *ctx.arguments), None, None
