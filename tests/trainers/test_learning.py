import copy

import pytest
import torch
from torch.nn import functional

from autoseg.runtime.devices import Runtime
from autoseg.storage.workspace import Run
from autoseg.trainers.loss import Batch, dice_and_cross_entropy
from autoseg.trainers.optimisers import Optimiser, orthogonalise, rate_factor
from autoseg.trainers.trainer import Trainer
from tests.helpers import fingerprint, model_for, plan_for


def test_the_loss_is_cross_entropy_minus_dice():
    logits, truth = torch.zeros(1, 2, 4), torch.tensor([[0, 0, 0, 1]])
    loss = dice_and_cross_entropy(logits, functional.one_hot(truth).mT.float(), None, regions=False, batch_dice=False)
    assert loss.item() == pytest.approx(functional.cross_entropy(logits, truth).item() - 2 * 0.5 / (2 + 1), abs=1e-4)


@pytest.mark.parametrize(
    ("found", "dice"),
    [((100, 4, 0), 1), ((100, 0, 0), 0.5), ((0, 4, 0), 0.5), ((100, 4, 16), (200 / 208 + 8 / 16) / 2)],
)
def test_a_small_lesion_counts_as_a_large_one_and_both_pay_for_a_false_one(found, dice):
    def patches(sizes):
        return functional.one_hot((torch.arange(200) < torch.tensor(sizes)[:, None]).long(), 2).mT.float()

    options = {"regions": False, "batch_dice": True, "lesion_dice": True, "kind": "dice"}
    loss = dice_and_cross_entropy(40 * patches(found), patches((100, 4, 0)), None, **options)
    assert loss.item() == pytest.approx(-dice, abs=1e-4)


@pytest.mark.parametrize("regions", [False, True])
def test_ignored_voxels_count_as_if_they_were_not_there(regions):
    torch.manual_seed(0)
    logits, targets = torch.randn(2, 3, 50), functional.one_hot(torch.randint(3, (2, 50))).mT.float()
    loss_mask = (torch.arange(50) < 30).float().expand(2, 1, 50)
    options = {"regions": regions, "batch_dice": True}
    torch.testing.assert_close(
        dice_and_cross_entropy(logits, targets * loss_mask, loss_mask, **options),
        dice_and_cross_entropy(logits[..., :30], targets[..., :30], None, **options),
    )


@pytest.mark.parametrize("shape", [(24, 216), (40, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = left.T @ orthogonalise([left * torch.logspace(0, -2, len(values)) @ right])[0] @ right.T
    assert torch.allclose(result, result.diag().diag(), atol=2e-2)
    assert ((result.diag() > 0.6) & (result.diag() < 1.25)).all()


def test_the_full_recipes_step_is_torchs_sgd():
    torch.manual_seed(0)
    recipe = model_for(plan_for(fingerprint(), preset="nnunet")).configuration.recipe
    ours = torch.nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    optimiser = Optimiser(ours, recipe)
    reference = torch.optim.SGD(theirs.parameters(), 0.01, momentum=0.99, weight_decay=3e-5, nesterov=True)
    for x in torch.randn(5, 3):
        for network in (ours, theirs):
            network.zero_grad()
            network(x).square().sum().backward()
        optimiser.step(0.01)
        reference.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_the_full_recipe_follows_nnunets_schedule():
    recipe = model_for(plan_for(fingerprint(), preset="nnunet")).configuration.recipe
    assert [rate_factor(recipe, 0, done) for done in (0, 0.5, 1)] == pytest.approx([1, 0.5**0.9, 0])


@pytest.mark.parametrize(
    ("preset", "network", "precision"),
    [("auto", "unet", "fp32"), ("auto", "resenc", "bf16"), ("auto", "unet", "fp16"), ("nnunet", None, "fp32")],
)
def test_each_recipe_and_precision_lowers_the_loss(tmp_path, preset, network, precision):
    torch.manual_seed(0)
    model = model_for(plan_for(fingerprint((8, 8, 8), (1, 1, 1)), 60, preset, network=network))
    images = torch.randn(2, 1, 8, 8, 8)
    batch = Batch(images, torch.cat([images < 0, images >= 0], 1).float(), None)
    trainer = Trainer(model, Runtime("cpu", precision, channels_last=True), Run(tmp_path))
    losses = [trainer.step(batch, 1).item() for _ in range(15)]
    assert losses[-1] < losses[0] - 0.5
