from functools import partial

import numpy as np
import pytest
import torch

from autoseg.inference import accumulator as accumulator
from autoseg.inference.scouting import is_unsettled
from autoseg.inference.window import SlidingWindow
from autoseg.plans.configuration import Window
from autoseg.plans.tiles import tile_starts


@pytest.fixture(autouse=True, params=["whole", "ring"])
def ring(request, monkeypatch):
    if request.param == "ring":
        monkeypatch.setattr(accumulator, "_WHOLE_VALUES", 0)
        monkeypatch.setattr(accumulator, "_PART_VALUES", 100)
        monkeypatch.setattr(accumulator, "_MANY_OUTPUTS", 2)


def sliding_window(forward, image, patch, overlap=0.5, mirror_axes=(), batch_size=1, roi=None, outputs=1):
    window = Window(overlap=overlap, mirror_axes=mirror_axes)
    return SlidingWindow([forward], outputs, patch, window, batch_size)(image, roi).whole()


@pytest.mark.parametrize("seed", range(20))
def test_a_voxelwise_network_gives_what_it_gives_on_the_whole_image(seed):
    rng = np.random.default_rng(seed)
    image = torch.tensor(rng.normal(size=(2, *rng.integers(1, 25, 3)))).float()
    patch = rng.integers(4, 13, rng.integers(2, 4)).tolist()
    scores = sliding_window(
        lambda tiles: torch.cat([tiles, tiles[:, :1] * 2], 1),
        image,
        patch,
        overlap=rng.choice([0, 0.25, 0.5]),
        mirror_axes=np.flatnonzero(rng.random(len(patch)) < 0.5).tolist(),
        batch_size=int(rng.integers(1, 6)),
        outputs=3,
    )
    torch.testing.assert_close(scores, torch.cat([image, image[:1] * 2]))


def test_tiles_overlap_by_half_from_edge_to_edge():
    assert tile_starts(110, 64, 0.5) == [0, 23, 46]
    assert np.prod([len(tile_starts(size, 128, 0.5)) for size in (478, 535, 535)]) == 448  # as nnU-Net lays them


def test_a_tile_counts_most_at_its_centre():
    image = torch.arange(24.0).expand(1, 1, 1, 24)
    scores = sliding_window(lambda tiles: tiles[..., :1].expand_as(tiles), image, (1, 16))  # each says its start
    weights = np.exp(-0.5 * ((13 - np.array([8, 16])) / 2) ** 2)
    assert scores[0, 0, 0, 13].item() == pytest.approx(np.average([0, 8], weights=weights))


def test_mirroring_averages_out_a_networks_bias():
    ramp = torch.arange(8.0).expand(1, 1, 8, 8)
    scores = sliding_window(lambda tiles: tiles + ramp, torch.zeros(1, 1, 8, 8), (8, 8), mirror_axes=[1])
    assert torch.allclose(scores, torch.tensor(3.5))


@pytest.mark.parametrize("seed", range(20))
def test_a_region_gets_the_same_scores_from_fewer_tiles(seed):
    rng = np.random.default_rng(seed)
    image = torch.tensor(rng.normal(size=(1, *rng.integers(1, 50, 3)))).float()
    patch, overlap = rng.integers(4, 13, 3).tolist(), rng.choice([0, 0.25, 0.5])
    roi = np.zeros(image.shape[1:], bool)
    roi.flat[rng.integers(roi.size, size=3)] = True
    tiles = []
    scores = sliding_window(lambda batch: tiles.append(batch) or batch, image, patch, overlap=overlap, roi=roi)
    torch.testing.assert_close(scores[0, roi], image[0, roi])
    assert len(tiles) <= 3


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("half", [False, True])
def test_scores_come_along_any_axis_and_average_the_networks(monkeypatch, axis, half):
    monkeypatch.setattr(accumulator, "_SINGLE_VALUES", 0 if half else 10**9)
    image = torch.randn(1, 20, 5, 23, generator=torch.Generator().manual_seed(0))
    window = SlidingWindow([torch.clone, lambda x: 3 * x], 1, (8, 8, 8), Window(overlap=0.5, mirror_axes=(0, 2)), 3)
    scores = torch.cat(list(window(image).chunks(axis)), axis + 1)
    torch.testing.assert_close(scores, 2 * image, atol=0.05 if half else 1e-5, rtol=0)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("MPS backend out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    ],
)
def test_a_full_device_is_met_by_the_host_and_then_by_smaller_batches(monkeypatch, error):
    events = []

    def forward(tiles):
        events.append(len(tiles))
        if len(tiles) > 2:
            raise error
        return tiles

    monkeypatch.setattr(
        accumulator.LogitAccumulator, "move_to_host", lambda self: "host" not in events and not events.append("host")
    )
    image = torch.arange(4.0 * 4 * 18).view(1, 4, 4, 18).expand(1, 4, 4, 18)
    scores = sliding_window(forward, image, (4, 4, 4), mirror_axes=(0, 1, 2), batch_size=8)
    torch.testing.assert_close(scores, image)
    assert events[:5] == [8, "host", 8, 4, 2]
    assert set(events[5:]) == {2}


def coarse_and_exact(image, patch, overlap=0.5, axis=0, roi=None):
    """Returns the logits of a region and the count of passes, coarse to fine and then exact."""
    results = []
    for unsettled in (partial(is_unsettled, regions=True), None):
        passes = []

        def forward(gain, tiles, passes=passes):  # it depends on the fold, the place in the tile and the mirroring
            passes.append(len(tiles))
            return gain * tiles + torch.linspace(-1, 1, tiles.shape[-1])

        forwards, window = [partial(forward, 1), partial(forward, 2)], Window(overlap=overlap, mirror_axes=(0, 1))
        progress = []
        stream = SlidingWindow(forwards, 1, patch, window, 3, "cpu", unsettled)(image, roi, progress.append)
        results += [torch.cat(list(stream.chunks(axis)), axis + 1), sum(passes)]
        assert progress == sorted(progress)
        assert progress[-1] == 1
    return results


@pytest.mark.parametrize("seed", range(12))
def test_coarse_to_fine_finds_a_single_voxel_anywhere_and_leaves_no_voxel_out(seed):
    rng = np.random.default_rng(seed)
    image = torch.full((1, *rng.integers(1, 30, 3)), -10.0)
    image.view(-1)[rng.integers(image.numel())] = 10
    patch = rng.integers(6, 13, rng.integers(2, 4)).tolist()
    quick, few, exact, many = coarse_and_exact(image, patch, rng.choice([0, 0.25, 0.5]), seed % 3)
    assert abs(quick.max() - exact.max()) < 0.6  # of the 2 by which the place in a tile moves a logit
    assert torch.equal(quick > -8, image > 0)
    assert few <= many


@pytest.mark.parametrize("half", [False, True])
def test_coarse_to_fine_spends_its_passes_on_the_label(monkeypatch, half):
    monkeypatch.setattr(accumulator, "_SINGLE_VALUES", 0 if half else 10**9)
    image = torch.full((1, 32, 32, 32), -10.0)
    image[0, 14:17, 20:23, 5:8] = 10
    quick, few, _, many = coarse_and_exact(image, (8, 8, 8))
    assert torch.equal(quick > -8, image > 0)
    assert few < many / 14


def test_coarse_to_fine_is_exact_where_everything_is_in_doubt():
    image = torch.randn(1, 20, 9, 17, generator=torch.Generator().manual_seed(0))
    quick, few, exact, many = coarse_and_exact(image, (8, 8, 8))
    torch.testing.assert_close(quick, exact)
    assert few == many


def test_coarse_to_fine_keeps_a_lesion_that_only_the_first_fold_misses():
    image = torch.full((1, 16, 16, 16), -10.0)
    image[0, 3, 4, 5] = 10
    forwards, window = [lambda tiles: tiles.clamp(max=-5), lambda tiles: tiles], Window(overlap=0.5, mirror_axes=(0,))
    logits = SlidingWindow(forwards, 1, (8, 8, 8), window, 3, "cpu", partial(is_unsettled, regions=True))(image)
    assert torch.equal(logits.whole() > 0, image > 0)
