"""The recipes' arithmetic, beside references from elsewhere."""

import copy
import itertools
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from autoseg.networks.unet import UNet
from autoseg.planners.topology import topology_for
from autoseg.plans.labels import Labels
from autoseg.runtime.devices import Runtime
from autoseg.trainers import intensity
from autoseg.trainers.batches import augment
from autoseg.trainers.cache import Arrays, CachedCase, locations_in
from autoseg.trainers.loss import skeleton_recall, supervised_loss
from autoseg.trainers.optimisers import Optimiser
from autoseg.trainers.sampling import Sampler
from autoseg.trainers.trainer import Trainer
from tests.helpers import fingerprint, model_for, plan_for

ROOT = Path(__file__).parents[2]
PEER = ROOT / ".peer" / "bin" / "python"


def preset(shape, labels=None):
    """nnU-Net's preset with that patch, a narrow network and no augmentation."""
    plan = plan_for(fingerprint(shape, (1, 1, 1), labels=labels), preset="nnunet")
    network = topology_for((1, 1, 1), shape).network("unet", (8,), (2,), 2)
    recipe = plan.configurations["3d_fullres"].recipe
    recipe = recipe.replace(augmentation=recipe.augmentation.none(), supervised_levels=max(1, len(network.strides) - 2))
    return model_for(plan, "3d_fullres", network=network, patch_size=shape, batch_size=2, recipe=recipe)


def with_recipe(model, **changes):
    configuration = model.configuration
    return model.replace(configuration=configuration.replace(recipe=configuration.recipe.replace(**changes)))


def sampler_of(model, image, indices, **more):
    case, maps = CachedCase(Path("case")), indices[None].astype(np.uint8)
    case.save(Arrays(image[None].astype(np.float32), maps, locations_in(maps, model.labels), **more))
    return Sampler([case], model.configuration, 0)


@pytest.mark.skipif(not PEER.exists(), reason="it needs `make peer`")
def test_the_presets_loss_and_gradients_equal_nnunets():
    rng, shape, ours = np.random.default_rng(0), (8, 8, 128), {}
    for number, (regions, ignore, batch_dice) in enumerate(itertools.product((False, True), (None, 3), (False, True))):
        targets, order = ({"a": (1, 2), "b": (2,)}, (1, 2)) if regions else ({"a": (1,), "b": (2,)}, None)
        model = preset(shape, Labels(targets=targets, regions_class_order=order, ignore=ignore))
        model = with_recipe(model, batch_dice=batch_dice, foreground_share=0.0)
        assert model.configuration.recipe.supervised_levels == 3
        mask = rng.integers(4 if ignore else 3, size=shape)
        crops = sampler_of(model, mask, mask).crops(0)  # as the image is the mask, it shows where the patches lie
        batch, trainer = augment(crops, model, "cpu"), Trainer(model, Runtime("cpu", "fp32", True), None)
        masks = batch.images.round().short().numpy()
        # The networks are in double precision, or rounding would put some voxel on the other side of a ReLU's kink.
        batch = replace(batch, images=batch.images + torch.from_numpy(rng.normal(size=batch.images.shape)))
        trainer.network.double()
        loss = trainer._loss(batch, 0)
        loss.backward()
        ours[f"{number}.npz"] = loss.item(), dict(trainer.network.named_parameters())
        declared = {"background": 0} | (targets if regions else {"a": 1, "b": 2}) | ({"ignore": 3} if ignore else {})
        settings = {"labels": declared, "regions_class_order": order, "batch_dice": batch_dice}
        settings["network"] = model.configuration.network.model_dump()
        weights = trainer.network.state_dict()
        np.savez(f"{number}.npz", settings=json.dumps(settings), images=batch.images, masks=masks, **weights)
    subprocess.run([PEER, ROOT / "tests/peer/loss.py", *ours], check=True)
    for path, (loss, parameters) in ours.items():
        theirs = np.load(path)
        errors = [np.abs(p.grad.numpy() - theirs[name]).max() for name, p in parameters.items() if p.grad is not None]
        assert loss == pytest.approx(theirs["loss"], abs=1e-5)
        assert max(errors) < 1e-5


def test_deep_supervision_takes_the_voxels_that_nearest_exact_does():
    model = preset((8, 8, 128))
    targets = functional.one_hot(torch.randint(2, (2, 8, 8, 128))).movedim(-1, 1).float()
    sizes = (8, 8, 128) // np.cumprod(model.configuration.network.strides, 0)
    perfect = [100 * functional.interpolate(targets, size.tolist(), mode="nearest-exact") for size in sizes[:4]]
    assert supervised_loss(perfect, targets, None, model) == pytest.approx(-1)


def test_with_an_ignore_label_the_preset_adds_up_the_regions_cross_entropies():
    labels = Labels(targets={"a": (1, 2), "b": (2,)}, regions_class_order=(1, 2), ignore=3)
    model, zeros = with_recipe(preset((8, 8, 16), labels), loss="ce"), torch.zeros(2, 2, 8, 8, 16)
    assert supervised_loss([zeros], zeros, zeros[:, :1] + 1, model) == pytest.approx(2 * np.log(2))


def test_the_presets_patches_are_centred_on_a_label_or_lie_within_the_case():
    mask = np.zeros((20, 20, 40))
    mask[1, 10, 38] = 1
    model = preset((8, 8, 16))
    sampler = sampler_of(model, np.ones(mask.shape), mask)
    for step in range(30):
        batch = augment(sampler.crops(step), model, "cpu")
        assert batch.targets[0, 1].nonzero().tolist() == [[1, 4, 8]]
        assert batch.images[1].min() > 0.999


def test_the_preset_blanks_the_outside_of_the_body_after_augmenting():
    model, body = preset((8, 8, 16)), np.zeros((8, 8, 16), np.uint8)
    body[2:6, 2:6, 4:12] = 1
    channels = [channel.replace(normalisation="masked_zscore") for channel in model.preparation.channels]
    model = model.replace(preparation=model.preparation.replace(channels=channels))
    model = with_recipe(model, augmentation=model.configuration.recipe.augmentation.replace(noise=1.0))
    batch = augment(sampler_of(model, body + 0.01, body, body=body[None]).crops(0), model, "cpu")
    assert np.array_equal(batch.images[1, 0] != 0, body)


def test_the_preset_blurs_every_axis_by_a_width_of_its_own():
    dot = torch.zeros(1, 1, 9, 9, 9)
    dot[0, 0, 4, 4, 4] = 1
    change = intensity.Change("blur", np.array([0]), np.array([0.7]), np.array([1]))
    blurred = intensity.apply_changes(dot, [change], in_plane=True, blur_per_axis=True)[0, 0].numpy()
    sigmas = [(-2 * np.log(blurred[tuple(4 + step)] / blurred[4, 4, 4])) ** -0.5 for step in np.eye(3, dtype=int)]
    assert len({round(sigma, 3) for sigma in sigmas if 0.5 <= sigma <= 1}) == 3
    assert np.allclose(blurred, ndimage.gaussian_filter(np.pad([[[1.0]]], 4), sigmas, radius=3), atol=1e-6)


@pytest.mark.parametrize("channels_last", [False, True])
def test_muons_step_is_torchs(channels_last):
    torch.manual_seed(0)
    recipe = model_for(plan_for(fingerprint(), 60)).configuration.recipe
    network = UNet(topology_for((1, 1), (16, 16)).network("unet", (4, 24), (2,), 1), 1, 2)
    Runtime("cpu", "fp32", channels_last).place(network)
    kernels = [network.get_parameter(name) for name in network.hidden_kernels()]
    matrices = [kernel.detach().flatten(1).clone() for kernel in kernels]
    before, optimiser = copy.deepcopy(matrices), Optimiser(network, recipe)
    references = [
        # torch scales a tall matrix's step up, which the recipe does not.
        torch.optim.Muon([matrix], 0.03 / max(1, len(matrix) / matrix.shape[1]) ** 0.5, 0, recipe.momentum)
        for matrix in matrices
    ]
    for _ in range(3):
        for parameter in network.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimiser.step(0.03)
        for kernel, matrix, reference in zip(kernels, matrices, references, strict=True):
            matrix.mul_(1 - 0.03 * recipe.weight_decay).grad = kernel.grad.flatten(1).clone()
            reference.step()
    for kernel, matrix, first in zip(kernels, matrices, before, strict=True):
        assert (kernel.flatten(1) - matrix).norm() < 0.05 * (matrix - first).norm()  # torch iterates in bf16


@pytest.mark.parametrize("name", ["sgd", "muon"])
def test_an_overflow_in_fp16_leaves_the_fused_optimisers_sound(name):
    recipe = model_for(plan_for(fingerprint(), 60)).configuration.recipe.replace(optimiser=name)
    network = UNet(topology_for((1, 1), (16, 16)).network("unet", (4,), (2,), 1), 1, 2)
    optimiser, scaler = Optimiser(network, recipe), torch.GradScaler("cpu", 4.0)
    optimiser._fused = optimiser._step_supports_amp_scaling = True  # as on CUDA
    scaler.scale(network(torch.randn(2, 1, 16, 16))[0].sum() * torch.inf).backward()
    scaler.unscale_(optimiser)
    scaler.step(optimiser, 0.03)
    assert all(parameter.isfinite().all() for parameter in network.parameters())
    assert not any(tensor.any() for tensor in optimiser.state.values())


def test_the_skeletons_recall_is_the_mean_probability_on_them():
    model = with_recipe(preset((8, 8, 16), Labels(targets={"a": (1,), "b": (2,), "c": (3,)})), skeleton_labels=(1, 3))
    probabilities = torch.tensor(
        [[0.1, 0.6, 0.2, 0.1], [0.3, 0.2, 0.3, 0.2], [0.1, 0.1, 0.1, 0.7], [0.7, 0.1, 0.1, 0.1]]
    )
    skeletons = functional.one_hot(torch.tensor([1, 1, 3, 2])).float()
    recall = skeleton_recall(probabilities.log().T[None], skeletons.T[None], model)
    assert recall == pytest.approx(((0.6 + 0.2) / 2 + 0.7) / 2, abs=1e-4)
