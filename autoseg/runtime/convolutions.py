"""A convolution that gives some rows of its output at a time, as the slab engine asks for them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a channels-last copy, whose strides say so even where an axis has one entry."""
    return tensor.detach().movedim(1, -1).to(dtype, memory_format=torch.contiguous_format, copy=True).movedim(-1, 1)


def rows_of(x: Tensor, start: int, stop: int) -> Tensor:
    """Returns those rows of the first spatial axis, with zeros beyond its ends."""
    before, after = max(-start, 0), max(stop - x.shape[2], 0)
    rows = x[:, :, start + before : stop - after]
    if before or after:
        rows = functional.pad(rows.movedim(1, -1), [0, 0] * (x.ndim - 2) + [before, after]).movedim(-1, 1)
    return rows


def convolve(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], bias: Tensor | None = None
) -> Tensor:
    """Calls oneDNN by name, since torch takes a far slower way on small inputs."""
    return torch.mkldnn_convolution(x, weight, bias, padding, stride, [1] * len(stride), 1)


class Convolution:
    """Pads with zeros by half its kernel. A subclass computes the same in a quicker way, for layers that it `suits`."""

    rows_at_once = 1  # it is quickest on a multiple of these

    def __init__(self, weight: Tensor, stride: Sequence[int], dtype: torch.dtype) -> None:
        self.stride, self.padding = list(stride), [size // 2 for size in weight.shape[2:]]
        self._depth = weight.shape[2]
        self._take(weight.detach(), dtype)

    def _take(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.weight = channels_last(weight, dtype)

    @staticmethod
    def suits(weight: Tensor, stride: Sequence[int]) -> bool:
        return True

    def reach(self, rows: slice) -> tuple[int, int]:
        """Returns the start and stop of the input's rows that those of the output draw on."""
        first, last = (row * self.stride[0] - self.padding[0] for row in (rows.start, rows.stop - 1))
        return first, last + self._depth

    def __call__(self, x: Tensor, rows: slice) -> Tensor:
        if rows.start or self.reach(slice(0, rows.stop + 1))[1] <= x.shape[2] + self.padding[0]:
            return convolve(rows_of(x, *self.reach(rows)), self.weight, self.stride, [0, *self.padding[1:]])
        return convolve(x, self.weight, self.stride, self.padding)
