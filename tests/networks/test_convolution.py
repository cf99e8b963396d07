"""The quick ways to convolve in training, beside torch's own convolution."""

import pytest
import torch
from torch.nn import functional

from autoseg.networks import winograd
from autoseg.networks.convolution import convolve


@pytest.mark.parametrize(
    ("depth", "kernel", "stride", "tile"),
    [
        *(
            (depth, (3, 3, 3), (1, 1, 1), tile)
            for depth, tile in ((12, 6), (5, 5), (4, 4), (16, 8), (9, 3), (14, 2), (7, None))
        ),
        (6, (3, 1, 3), (1, 1, 1), 6),
        *((depth, (3, 3, 3), (2, 2, 2), None) for depth in (1, 7, 8)),
        (6, (1, 3, 3), (1, 2, 2), None),
        (6, (5, 5, 5), (1, 1, 1), None),
    ],
)
def test_the_result_and_its_gradients_are_torchs(depth, kernel, stride, tile, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    torch.manual_seed(0)
    parts = [torch.randn(2, depth, 10, 13, width).movedim(-1, 1).requires_grad_() for width in (8, 3)]
    weight = torch.randn(5, 11, *kernel, requires_grad=True)
    assert winograd.tile_for(parts[0], weight, stride) == tile
    padding = [size // 2 for size in kernel]
    results = convolve(parts, weight, stride), functional.conv3d(torch.cat(parts, 1), weight, None, stride, padding)
    grad = torch.randn_like(results[1])
    ours, theirs = ((result, *torch.autograd.grad(result, [*parts, weight], grad)) for result in results)
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()
