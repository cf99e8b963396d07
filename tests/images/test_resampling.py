from dataclasses import replace

import numpy as np
import pytest
import torch
from skimage.transform import resize

from autoseg.images import label_maps, resampling
from autoseg.images.logit_stream import LogitStream
from autoseg.images.resampling import matrices
from autoseg.plans.interpolation import Method

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(resampling, "_CHUNK_VALUES", 1000)
    monkeypatch.setattr(resampling, "_BLOCK", 4)


def resampled(image, shape, kernel, spacing=(1, 1, 1)):
    method = Method(kernel=kernel)
    read = torch.tensor(image).float().__getitem__
    return resampling.resample_image(read, image.shape, shape, method, method.thick_axis(spacing))


@pytest.mark.parametrize("shape", [(17, 31, 9), (5, 12, 40), (11, 20, 14)])
@pytest.mark.parametrize(("kernel", "order"), [("cubic", 3), ("linear", 1)])
def test_matrices_equal_scikit_image(shape, kernel, order):
    image = RNG.normal(size=(11, 20, 15))
    ours = resampled(image, shape, kernel)
    assert np.allclose(ours, resize(image, shape, order, mode="edge", anti_aliasing=False), atol=1e-4)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
def test_thick_slices_are_resampled_one_by_one_and_repeated(order):
    image = RNG.normal(size=(4, 20, 15)) * np.arange(1, 5)[:, None, None]
    slices = np.stack([resize(plane, (33, 21), 3, mode="edge", anti_aliasing=False) for plane in image])
    ours = resampled(image.transpose(order), np.take((8, 33, 21), order), "cubic", np.take((5, 1, 1), order).tolist())
    assert np.allclose(ours, slices.repeat(2, axis=0).transpose(order), atol=1e-4)


def test_area_resampling_averages_blocks():
    image = RNG.normal(size=(6, 12, 8))
    ours = resampled(image, (3, 4, 2), "area")
    assert np.allclose(ours, image.reshape(3, 2, 4, 3, 2, 4).mean(axis=(1, 3, 5)), atol=1e-5)


def test_a_coarse_voxel_knows_its_two_largest_labels():
    indices = np.array([[[0, 0, 0, 2, 2, 2, 2, 2, 2, 1, 1, 1, 0, 0, 0, 0]]], np.uint8)
    first, second, share = label_maps.resample_labels(indices, (1, 1, 4), matrices((1, 1, 16), (1, 1, 4), "area", None))
    assert first.ravel().tolist() == [0, 2, 1, 0]
    assert second.ravel()[[0, 2]].tolist() == [2, 2]
    assert share.ravel().tolist() == [64, 0, 64, 0]


@pytest.mark.parametrize("shape", [(49, 33, 27), (4, 9, 30)])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("regions", [False, True])
def test_deciding_in_blocks_equals_resampling_everything_first(monkeypatch, shape, axis, regions):
    monkeypatch.setattr(label_maps, "_BLOCK_VALUES", 3000)
    scores = RNG.normal(size=(4, 37, 19, 10))
    scores[1:, :13] = scores[1:, :, -4:] = scores[2, 20:] = -5
    whole = torch.tensor(np.array([resize(plane, shape, 1, mode="edge", anti_aliasing=False) for plane in scores]))
    source = (
        replace(LogitStream.of(torch.tensor(scores).float()), axis=axis),
        matrices(scores.shape[1:], shape, "linear", None),
    )
    expected = label_maps.decide(whole, regions=True) if regions else whole.argmax(0)
    assert np.array_equal(label_maps.decide_resampled(source, regions=regions), expected)


def test_later_regions_paint_over_earlier_ones():
    scores = torch.tensor([[-1.0, 1, 1, -1], [-1, -1, 1, 1]]).view(2, 1, 1, 4)
    assert label_maps.decide(scores, regions=True).ravel().tolist() == [0, 1, 2, 2]
