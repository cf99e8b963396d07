import numpy as np
import psutil
import pytest
import torch
from batchgenerators.augmentations.color_augmentations import augment_contrast, augment_gamma
from scipy import ndimage

from autoseg.plans.labels import Labels
from autoseg.trainers import intensity, spatial
from autoseg.trainers.batches import augment
from autoseg.trainers.cache import Arrays, CachedCase, locations_in
from autoseg.trainers.sampling import Sampler
from tests.helpers import fingerprint, model_for, plan_for

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(2, 9, 10, 11)).astype(np.float32)
TWO = Labels(targets={"a": (1,), "b": (2,)})


def model(labels=TWO, preset="nnunet", name=None, **changes):
    return model_for(plan_for(fingerprint((16, 16, 16), (2, 1, 1), labels=labels), 600, preset), name, **changes)


def cached(folder, indices, labels=TWO):
    """A case whose image equals its label indices."""
    folder.mkdir(exist_ok=True)
    case, maps = CachedCase(folder / "case"), indices[None].astype(np.uint8)
    case.save(Arrays(maps.astype(np.float32), maps, locations_in(maps, labels)))
    return case


def draw_matrix(augmentation, spacing):
    return spatial.pose_matrices(np.array([spatial.draw_pose(RNG, augmentation, 3)]), augmentation, spacing)[0]


def plain(of):
    """The model with spatial augmentation on every patch, and no change of intensity."""
    recipe = of.configuration.recipe
    augmentation = recipe.augmentation.replace(rotation=1, scaling=1, **dict.fromkeys(intensity._RANGES, 0))
    return of.replace(configuration=of.configuration.replace(recipe=recipe.replace(augmentation=augmentation)))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (intensity.contrast, lambda x, p: augment_contrast(x, lambda: p, preserve_range=True)),
        (intensity.gamma, lambda x, p: augment_gamma(x, (p, p + 1e-9), per_channel=True, retain_stats=True)),
        (
            lambda x, p: intensity.blur(x, {1: p, 2: p, 3: p}),
            lambda x, p: ndimage.gaussian_filter(x, (0, p, p, p), mode="nearest", radius=3),
        ),
    ],
)
def test_a_batched_change_equals_the_reference_one_image_at_a_time(ours, theirs):
    parameters = (1.1, 1.4)
    expected = [theirs(image[None].copy(), p)[0] for image, p in zip(IMAGES, parameters, strict=True)]
    assert np.allclose(ours(torch.tensor(IMAGES), torch.tensor(parameters).view(2, 1, 1, 1)), expected, atol=1e-4)


def test_changes_touch_only_the_rows_that_were_drawn():
    for name, (low, high, _) in intensity._RANGES.items():
        change = intensity.Change(name, np.array([1]), np.array([0.8 * low + 0.2 * high]), np.array([0]))
        result = intensity.apply_changes(torch.tensor(IMAGES)[:, None], [change], in_plane=False)[:, 0]
        assert np.array_equal(result[0], IMAGES[0])
        assert 0 < np.abs(result[1].numpy() - IMAGES[1]).mean() < 1


def test_the_warp_equals_scipys_affine_transform():
    matrix = draw_matrix(plain(model()).configuration.recipe.augmentation, (2, 1, 1))
    centre, patch = np.array([4.2, 5, 4.6]), np.array([6, 8, 7])
    grid = spatial.sampling_grid(torch.tensor(np.column_stack([matrix, centre]))[None].float(), patch)
    offset = centre - matrix @ (patch - 1) / 2
    expected = ndimage.affine_transform(IMAGES[0], matrix, offset, tuple(patch), order=1, mode="grid-constant")
    assert np.allclose(spatial.warp(torch.tensor(IMAGES[:1, None]), grid)[0, 0], expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(9, 10, 11), (12, 13)])
def test_warped_labels_equal_each_labels_own_interpolation(shape):
    first = ndimage.zoom(RNG.integers(4, size=(2, *[3] * len(shape))), (1, *np.divide(shape, 3)), order=0)
    second, share = RNG.integers(4, size=first.shape), RNG.integers(128, size=first.shape) * (first == 2)
    maps = torch.tensor(np.stack([first, second, share], 1), dtype=torch.uint8)
    grid = RNG.uniform(-3, 15, (2, len(shape), *[7] * len(shape))).astype(np.float32)
    warped = spatial.warp_labels(maps, torch.tensor(grid), 4, soft=True)
    for sample, index in np.ndindex(2, 4):
        filled = ((first == index) * (255 - share) + (second == index) * share)[sample] / 255
        expected = ndimage.map_coordinates(filled, grid[sample], order=1, mode="grid-constant", cval=index == 0)
        assert np.allclose(warped[sample, index], expected, atol=1e-5)
    nearest = ndimage.map_coordinates(first[1], grid[1], order=0, mode="grid-constant")
    assert np.array_equal(spatial.warp_nearest(maps, torch.tensor(grid))[1, 0], nearest)


def test_a_rotation_keeps_distances_in_millimetres_and_never_mirrors():
    augmentation = model().configuration.recipe.augmentation.replace(rotation=1, scaling=0, mirror_axes=())
    spacing = np.array([5.0, 1, 2])
    world = spacing[:, None] * draw_matrix(augmentation, spacing) / spacing
    assert np.allclose(world @ world.T, np.eye(3))
    assert np.linalg.det(world) == pytest.approx(1)


@pytest.mark.parametrize("name", ["2d", "3d_fullres"])
def test_labels_move_with_their_image(tmp_path, name):
    indices = np.zeros((30, 40, 35))
    indices[8:20, 5:25, 12:30] = 1
    chosen = plain(model(name=name))
    sampler = Sampler([cached(tmp_path, indices)], chosen.configuration, 0)
    for step in range(10):
        batch = augment(sampler.crops(step), chosen, "cpu")
        clear = (batch.images[:, 0] - 0.5).abs() > 1e-3
        assert batch.targets[0, 1].any()
        assert torch.equal(batch.targets[:, 1][clear] > 0, batch.images[:, 0][clear] > 0.5)


def test_a_rare_label_gets_its_share_and_is_not_always_centred(tmp_path):
    common, rare = np.zeros((2, 50, 50, 50))
    common[5:45, 5:45, 5:45] = rare[5:45, 5:45, 5:45] = 1
    rare[24:27, 24:27, 24:27] = 2
    chosen = plain(model(recipe=model().configuration.recipe.replace(conventions="autoseg")))
    sampler = Sampler([cached(tmp_path / "a", common)] * 15 + [cached(tmp_path / "b", rare)], chosen.configuration, 0)
    aimed = [augment(sampler.crops(step), chosen, "cpu").targets[0, 2].numpy() for step in range(200)]
    places = [np.argwhere(target).mean(axis=0) for target in aimed if target.any()]
    assert 25 < len(places) < 60  # a fifth; drawn by case it would be one in 32
    assert (np.std(places, axis=0) > 1.5).all()


def test_regions_and_ignored_voxels_become_targets(tmp_path):
    labels = Labels(targets={"whole": (1, 2), "core": (2,)}, regions_class_order=(1, 2), ignore=9)
    indices = np.arange(16**3).reshape(16, 16, 16) % 4
    chosen = plain(model(labels))
    recipe = chosen.configuration.recipe
    still = recipe.replace(augmentation=recipe.augmentation.replace(rotation=0, scaling=0))
    batch = augment(
        Sampler([cached(tmp_path, indices, labels)], chosen.configuration.replace(recipe=still), 0).crops(0),
        chosen,
        "cpu",
    )
    index = batch.images[:, 0].round()
    assert torch.equal(batch.targets[:, 0] > 0.5, (index == 1) | (index == 2))
    assert torch.equal(batch.targets[:, 1] > 0.5, index == 2)
    assert torch.equal(batch.loss_mask[:, 0] < 0.5, index == 3)


def test_a_cached_case_is_mapped_and_not_read(tmp_path):
    case = cached(tmp_path, np.zeros((200, 256, 256), np.uint8))
    before = psutil.Process().memory_info().rss
    arrays = case.open()
    assert psutil.Process().memory_info().rss - before < arrays.image.nbytes / 4
