"""What only a real CUDA GPU runs."""

import pytest
import torch

from autoseg.networks.norm import InstanceNorm
from autoseg.runtime.devices import Runtime
from autoseg.trainers.loss import Batch
from autoseg.trainers.trainer import Trainer
from tests.helpers import fingerprint, model_for, plan_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.mark.parametrize(
    ("preset", "network", "norm", "precision"),
    [
        ("auto", "unet", "instance", "bf16"),
        ("auto", "unet", "instance", "fp16"),
        ("auto", "unet", "batch", "fp32"),
        ("auto", "resenc", "instance", "fp32"),
        ("auto", "attention-unet", "instance", "fp32"),
        ("nnunet", None, "instance", "fp16"),
    ],
)
def test_replayed_steps_follow_new_batches_and_rates_as_plain_ones_do(preset, network, norm, precision):
    model = model_for(plan_for(fingerprint((16, 16, 16), (1, 1, 1)), 60, preset, network=network), "3d_fullres")
    configuration = model.configuration.replace(network=model.configuration.network.replace(norm=norm))
    model, runtime = model.replace(configuration=configuration), Runtime("cuda", precision, channels_last=True)
    replayed, plain = Trainer(model, runtime, None), Trainer(model, runtime, None)
    plain._replayer = None
    torch.manual_seed(0)
    losses = []
    for step in range(24):
        images = torch.randn(2, 1, *configuration.patch_size, device="cuda")
        mask = torch.ones_like(images) if step % 2 else None
        batch = Batch(images, torch.cat([images < step / 24, images >= step / 24], 1).float(), mask)
        losses.append([trainer.step(batch, 0.5 if step < 12 else 0) for trainer in (replayed, plain)])
        if step == 11:
            learnt = [parameter.detach().clone() for parameter in replayed.network.parameters()]
    recordings = replayed._replayer._recordings.values()
    assert len(recordings) >= 2
    assert all(recordings)
    torch.testing.assert_close(*torch.tensor(losses).T, atol=0.03, rtol=0.03)
    assert all(map(torch.equal, learnt, replayed.network.parameters()))


@pytest.mark.parametrize("shape", [(1, 8, 6, 5, 4), (2, 8, 9, 7), (3, 32, 32, 32, 32), (5, 8, 4, 4, 4)])
def test_instance_norm_is_torchs_in_either_layout(shape):
    torch.manual_seed(0)
    norm, results = InstanceNorm(shape[1]).cuda(), []
    torch.nn.init.normal_(norm.weight)
    x, grad = torch.randn(2, *shape, device="cuda") * 3 + 1
    for given in (x.clone(), x.movedim(1, -1).contiguous().movedim(-1, 1)):
        y = norm(given.requires_grad_())
        results.append([y, *torch.autograd.grad(y, [given, *norm.parameters()], grad)])
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-3)
