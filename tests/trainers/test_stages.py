import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from autoseg.core.volume import bounding_box, box_shape
from autoseg.networks.catalogue import build_network
from autoseg.planners.handovers.region import REGION
from autoseg.plans.handover import CoarseLabels
from autoseg.runtime.devices import Runtime
from autoseg.trainers.batches import augment
from autoseg.trainers.cache import Arrays, CachedCase, locations_in
from autoseg.trainers.distributed import SINGLE_PROCESS
from autoseg.trainers.handovers.base import Step
from autoseg.trainers.handovers.labels import perturb
from autoseg.trainers.handovers.region import choose_dilation, class_weights
from autoseg.trainers.handovers.saliency import draw_shape, phase_at, pixels_around, saliency_loss
from autoseg.trainers.loss import Batch, dice_and_cross_entropy
from autoseg.trainers.sampling import Sampler
from tests.helpers import dice, fingerprint, model_for, plan_for

PLAN = plan_for(fingerprint((48, 48, 48), (1, 1, 1), cases=5, thickness=10), 60)
BALL = (np.linalg.norm(np.moveaxis(np.indices((48,) * 3), 0, -1) - (20, 24, 30), axis=-1) < 9).astype(np.uint8)
INTENSITIES = (
    "noise",
    "blur",
    "brightness",
    "contrast",
    "low_resolution",
    "inverted_gamma",
    "gamma",
    "tone",
    "shading",
)


def batches(tmp_path, name, previous=None, region=None, count=12, **augmentation):
    """Of a case whose image is its label."""
    recipe = PLAN.configurations[name].recipe
    changed = recipe.augmentation.replace(**dict.fromkeys(INTENSITIES, 0), **augmentation)
    model = model_for(PLAN, name, recipe=recipe.replace(augmentation=changed))
    case = CachedCase(tmp_path / "case", None if previous is None else tmp_path / "guide")
    case.save(Arrays(BALL[None].astype(np.float32), BALL[None], locations_in(BALL[None], model.labels)))
    if previous is not None:
        case.save_previous(previous, locations_in(BALL[None], model.labels, region))
    sampler = Sampler([case], model.configuration, 0)
    return [augment(sampler.crops(step), model, "cpu") for step in range(count)]


def test_elastic_deformation_bends_an_image_and_its_labels_alike(tmp_path):
    volumes = []
    for batch in batches(tmp_path, "3d_fullres", rotation=0, scaling=0, elastic=1, elastic_grid=8, elastic_sigma=2):
        torch.testing.assert_close(batch.images[:, 0], batch.targets[:, 1])
        volumes.append(((batch.images > 0.05) & (batch.images < 0.95)).sum())
    assert min(volumes) > 0  # without it, a patch's voxels fall on the case's own


def test_a_candidate_stage_samples_and_takes_its_loss_in_the_region(tmp_path):
    region = ndimage.binary_dilation(BALL, iterations=2)
    region[:, :, 33:] = False
    for batch in batches(tmp_path, "3d_candidate", region.view(np.uint8), region, rotation=0, scaling=0, elastic=0):
        assert batch.loss_mask.sum((1, 2, 3, 4)).min() > 0
        assert batch.loss_mask.mean() < 0.9
        torch.testing.assert_close(batch.targets[:, 1:], batch.images * batch.loss_mask)
        torch.testing.assert_close(batch.targets.sum(1, keepdim=True), batch.loss_mask)


def test_the_coarse_labels_lie_on_the_image_and_are_sometimes_spoilt(tmp_path):
    samples = [batch.images[0].numpy() > 0.5 for batch in batches(tmp_path, "3d_cascade_fullres", BALL, count=40)]
    overlaps = np.array([dice(image, previous) for image, previous in samples])
    assert 0 < np.mean(overlaps > 0.95) < 0.5 < np.mean(overlaps > 0.6) < 0.9


def test_perturbation_shrinks_grows_and_removes():
    mask = BALL.copy()
    mask[40:44, 2:6, 2:6] = 1
    rng, spacing = np.random.default_rng(0), (1, 1, 1)
    morph, remove = (CoarseLabels(morphology=share, radius_mm=3, removal=1 - share) for share in (1, 0))
    volumes = [perturb(rng, BALL, morph, spacing).sum() for _ in range(20)]
    assert min(volumes) < 0.7 * BALL.sum() < 1.3 * BALL.sum() < max(volumes)
    assert {perturb(rng, mask, remove, spacing).sum() for _ in range(20)} == {BALL.sum(), 4**3}


def test_perturbation_shifts_and_blanks():
    rng, still = np.random.default_rng(0), CoarseLabels(morphology=0, radius_mm=6, removal=0)
    moved = [ndimage.center_of_mass(perturb(rng, BALL, still.replace(shift=1), (3, 1, 1))) for _ in range(40)]
    assert np.abs(np.subtract(moved, (20, 24, 30))).max(axis=0).tolist() == [1, 3, 3]
    assert not perturb(rng, BALL, still.replace(blank=1), (1, 1, 1)).any()


def test_the_dilation_is_the_least_that_holds_every_label_and_one_more():
    voxels = np.zeros((2, REGION.most_voxels + 2), int)
    voxels[0, 0] = 10**6
    assert choose_dilation(voxels, REGION) == 3
    voxels[1, [0, 5, 9]] = 900, 95, 5
    assert choose_dilation(voxels, REGION) == 6
    voxels[1, -1] = 20
    assert choose_dilation(voxels, REGION) is None


def test_class_weights_are_roths_and_weigh_as_torchs_do():
    weights = class_weights(np.array([70, 20, 10]), 100)
    assert weights == pytest.approx([0.3 / 2, 0.8 / 2, 0.9 / 2])
    torch.manual_seed(0)
    logits, truth, weights = torch.randn(2, 3, 50), torch.randint(3, (2, 50)), torch.tensor(weights)
    targets = functional.one_hot(truth).mT.float()
    weighted, plain = (
        dice_and_cross_entropy(logits, targets, None, regions=False, batch_dice=True, weights=w)
        for w in (weights, None)
    )
    expected = functional.cross_entropy(logits, truth, weights) - functional.cross_entropy(logits, truth)
    torch.testing.assert_close(weighted - plain, expected)


def test_rstn_sees_three_adjacent_slices_in_each_view_in_turn(tmp_path):
    found = batches(tmp_path, "rstn")
    assert [batch.view for batch in found[:6]] == [0, 1, 2, 0, 1, 2]
    for batch in found:
        torch.testing.assert_close(batch.images[:, 1], batch.targets[:, 1])
    assert any(not torch.equal(batch.images[:, 0], batch.images[:, 2]) for batch in found)


def test_the_saliency_starts_as_the_identity_and_later_trains_the_coarse_network():
    torch.manual_seed(0)
    saliency = PLAN.configurations["rstn"].saliency.replace(coarse_weight=0, shared=False)
    network = build_network(model := model_for(PLAN, "rstn", handover=saliency))
    images = torch.randn(model.configuration.batch_size, 3, *model.configuration.patch_size)
    fine = network.fine[0]
    torch.testing.assert_close(fine(torch.cat([images, torch.rand_like(images[:, :1])], 1)), fine.unet(images))
    assert [phase_at(done, saliency) for done in (0, 0.12, 0.13, 0.49, 0.51, 1)] == [0, 0, 1, 1, 2, 2]

    torch.nn.init.normal_(fine.transform[2].weight)
    batch = Batch(images, torch.cat([images[:, :1] < 1, images[:, :1] >= 1], 1).float(), None)
    for done, reaches in ((0, False), (0.3, True)):
        network.zero_grad()
        saliency_loss(
            Step(model, network, network, Runtime("cpu", "fp32", False), SINGLE_PROCESS, None), batch, done
        ).backward()
        assert any(p.grad is not None and p.grad.any() for p in network.coarse[0].parameters()) == reaches


@pytest.mark.parametrize("seed", range(10))
def test_crops_hold_their_masks_and_fit_the_network(seed):
    rng = np.random.default_rng(seed)
    configuration = PLAN.configurations["rstn"].replace(patch_size=(96, 64))
    shape = draw_shape(rng, (30, 20), configuration)
    assert not np.mod(shape, configuration.network.total_stride).any()
    masks = torch.zeros(3, 96, 64, dtype=torch.bool)
    for mask, (top, left) in zip(masks, rng.integers((67, 45), size=(3, 2)), strict=True):
        mask[top : top + 30, left : left + 20] = True
    pixels = pixels_around(masks, shape, torch.from_numpy(rng.random((3, 2), np.float32)))
    assert masks.flatten(1).gather(1, pixels).sum(1).tolist() == [600] * 3
    boxes = torch.zeros_like(masks).flatten(1).scatter(1, pixels, True).view_as(masks)
    assert {box_shape(bounding_box(box.numpy())) for box in boxes} == {shape}


def test_rstn_is_planned_with_one_unet_for_all_its_parts():
    network = build_network(model_for(PLAN, "rstn"))
    assert len({*network.coarse, *(fine.unet for fine in network.fine)}) == 1
