"""Training and prediction with nnU-Net's Liver network on a GPU, beside that network under nnU-Net's settings.

It needs the environment of `make test`, and no data.

python -m tests.benchmarks.gpu [--device cpu --side 32]     # those options only try the script
"""

import argparse
import itertools
import time
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from skimage.transform import resize

from autoseg.core.volume import Grid, Volume
from autoseg.inference.predictor import CasePredictor, mask_of
from autoseg.inference.stage import Stage
from autoseg.inference.window import gaussian
from autoseg.plans.tiles import lay_tiles, mirrorings
from autoseg.runtime.devices import Runtime
from autoseg.runtime.machine import available_kind, describe
from autoseg.trainers import trial
from autoseg.trainers.loss import Batch, supervised_loss
from autoseg.trainers.trainer import Trainer
from tests.helpers import fingerprint, model_for, plan_for
from tests.nnunet_models import configuration, network_of


def seconds(work, runtime, warm=0, times=1):
    for _ in range(warm):
        work()
    runtime.synchronise()
    started = time.perf_counter()
    for _ in range(times):
        work()
    runtime.synchronise()
    return (time.perf_counter() - started) / times


def reference_step(network, batch, model, kind):
    """fp16 with a scaler, channels-first, compiled, and torch's plain SGD."""
    optimiser = torch.optim.SGD(network.parameters(), 0.01, 0.99, weight_decay=3e-5, nesterov=True)
    scaler = torch.GradScaler(kind, enabled=kind == "cuda")
    forward = torch.compile(network, disable=kind != "cuda")

    def step():
        optimiser.zero_grad()
        with torch.autocast(kind, enabled=kind == "cuda"):
            logits = forward(batch.images)[: model.configuration.recipe.supervised_levels]
        loss = supervised_loss([level.float() for level in logits], batch.targets, None, model)
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 12)
        scaler.step(optimiser)
        scaler.update()
        return float(loss.detach())

    return step


@torch.inference_mode()
def reference_mask(network, scan, model, kind):
    """scikit-image in double precision around one fp16 tile at a time, summed on the device."""
    config, values = model.configuration, scan.data[0].astype(float)
    shape, patch = config.shape_for(values.shape, scan.grid.spacing), config.patch_size
    image = resize((values - values.mean()) / values.std(), shape, 3, mode="edge", anti_aliasing=False)
    image = torch.from_numpy(image).float().to(kind)[None, None]
    z, y, x = map(gaussian, patch)
    weight = (10 * z[:, None, None] * y[:, None] * x).half().clamp(min=6e-8).to(kind)
    sums = torch.zeros(model.labels.outputs + 1, *shape, dtype=torch.half, device=kind)
    flips = [[axis + 2 for axis in axes] for axes in mirrorings(config.window.mirror_axes)]
    for corner, flip in itertools.product(lay_tiles(shape, patch, 0.5), flips):
        box = [slice(start, start + side) for start, side in zip(corner, patch, strict=True)]
        with torch.autocast(kind, enabled=kind == "cuda"):
            sums[(slice(-1), *box)] += network(image[(..., *box)].flip(flip)).flip(flip)[0] * weight
        sums[(-1, *box)] += weight
    logits = (sums[:-1] / sums[-1]).cpu().double().numpy()
    return np.argmax([resize(plane, values.shape, 1, mode="edge", anti_aliasing=False) for plane in logits], axis=0)


def random_batch(model, kind):
    images = torch.randn(model.configuration.batch_size, 1, *model.configuration.patch_size, device=kind)
    return Batch(images, torch.cat([images < 1, images >= 1], 1).float(), None)


def short_runs(device, runtime):
    """Prints what CUDA graphs gain on the networks that two minutes get."""
    plan = plan_for(fingerprint((200, 256, 256), (1.5, 1.5, 1.5), cases=20), 120, device=device)
    for name in ("2d", "3d_fullres"):
        model = model_for(plan, name)
        trainer = Trainer(model, runtime, None)
        step = partial(trainer.step, random_batch(model, device.kind), 1)
        replayed, trainer._replayer = seconds(step, runtime, 5, 40), None
        print(
            f"{name}, {model.configuration.batch_size} of {model.configuration.patch_size}: a step takes "
            f"{1000 * seconds(step, runtime, 2, 40):.1f} ms plainly and {1000 * replayed:.1f} ms as a CUDA graph; "
            f"the planner expects {1000 * plan.forecasts[name].step_seconds:.1f} ms"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--side", type=int, default=128, help="of the patch")
    arguments = parser.parse_args()
    device, side = describe(available_kind(arguments.device)), arguments.side
    kind, runtime = device.kind, Runtime(device.kind, device.precision, device.channels_last)
    print(f"{device.name}, {device.precision}, channels-last: {device.channels_last}, {device.gflops:,.0f} GFLOP/s")
    facts = fingerprint((480, 512, 512) if side == 128 else (side,) * 3, (1.0, 0.77, 0.77), cases=131)
    plan = plan_for(facts, preset="nnunet", device=device)
    model = model_for(plan, "3d_fullres", batch_size=2)
    spec, patch = model.configuration.network, model.configuration.patch_size
    settings = configuration((1, 1, 1), patch, features=spec.features_per_stage)
    theirs = network_of(settings, 1, 2, strides=spec.strides, deep_supervision=True).to(kind)
    if kind == "cuda":
        peak, expected = trial.peak_bytes(model, runtime, 2), plan.forecasts["3d_fullres"].memory_bytes
        print(f"a step takes {(peak or np.inf) / 2**30:.1f} GB; the planner expects {expected / 2**30:.1f} GB")
        short_runs(device, runtime)

    batch, trainer = random_batch(model, kind), Trainer(model, runtime, None)
    steps = reference_step(theirs, batch, model, kind), lambda: trainer.step(batch, 1)
    other, own = (2 / seconds(step, runtime, *(5, 40) if kind == "cuda" else (1, 1)) for step in steps)
    print(f"patches a second, unaugmented: nnU-Net's settings {other:.1f}, autoseg {own:.1f}: {own / other:.2f} times")

    shape = (512, 512, 64) if side == 128 else (side + 4, side + 4, side // 2 + 2)
    data = np.random.default_rng(0).integers(-200, 200, (1, *shape[::-1]), np.int16)
    scan = Volume(data, Grid(shape, np.diag([0.8, 0.8, 2, 1])), Path("noise"), nibabel.Nifti1Header())
    theirs.decoder.deep_supervision = False
    other = seconds(lambda: reference_mask(theirs.eval(), scan, model, kind), runtime)
    predictor = CasePredictor(Stage(model, [trainer.network.eval()], runtime))
    own = seconds(lambda: mask_of([predictor(scan)]), runtime)
    print(
        f"a mask of {shape}, mirrored: nnU-Net's settings {other:.1f} s, autoseg {own:.1f} s: {other / own:.1f} times"
    )


if __name__ == "__main__":
    main()
