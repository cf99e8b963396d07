"""Every network, through the commands."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from autoseg.networks.backbone import backbone
from autoseg.networks.cost import cost_of
from autoseg.trainers import trainer
from autoseg.trainers.sampling import Sampler
from tests.commands.test_faults import at_calls
from tests.helpers import LAPTOP, balls, dice, fingerprint, load, ok, plan_for, read, refused, run, save

NETWORKS = ("attention-unet", "uception", "dual-path", "triplanar")
CARD = LAPTOP.replace(kind="cuda", memory_gb=24, gflops=50_000, layer_seconds=1e-4, precision="bf16")


@pytest.mark.parametrize("config", ["3d_fullres", "2d"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_overfits_a_phantom_and_survives_export(name, config):
    image, labels = balls(0)
    save(Path("data/images/a.nii"), image)
    save(Path("data/labels/a.nii"), labels)
    ok("plan", "data", "--time", "20s", "--network", name)
    ok("train", "--fold", "all", "--config", config, "--steps", 70)
    ok("export", "-o", "model.zip")
    ok("predict", "-i", "data/images", "-o", "own")
    ok("predict", "-i", "data/images", "-o", "exported", "-m", "model.zip")
    assert np.array_equal(load("own/a.nii"), load("exported/a.nii"))
    assert min(dice(load("own/a.nii") == value, labels == value) for value in (1, 2)) > 0.88
    ok("report")
    assert ("self-attention at" in Path("runs/data/report.html").read_text()) == (name == "attention-unet")


@pytest.mark.parametrize("name", NETWORKS)
def test_the_planner_sizes_each_to_the_time_and_the_memory(name):
    short, long = (plan_for(fingerprint(), seconds, network=name) for seconds in (120, 7200))
    work = []
    for plan in (short, long):
        chosen = plan.configurations[plan.default]
        cost = cost_of(chosen.network, chosen.patch_size, 1, 2)
        kernels = sum(p.numel() for key, p in backbone(chosen.network, 1, 2).named_parameters() if p.ndim > 1)
        assert cost.parameters == pytest.approx(kernels, rel=0.02)
        assert plan.forecasts[plan.default].steps > 300
        work.append(cost.work)
    assert work[1] > 3 * work[0]
    for memory_gb in (8, 24):
        plan = plan_for(fingerprint(), device=CARD, network=name, memory_gb=memory_gb)
        assert plan.configurations[plan.default].network.name == name
        assert 0.3 * memory_gb < plan.forecasts[plan.default].memory_bytes / 2**30 <= memory_gb


def weights(workspace):
    return load_file(Path(workspace, "models/3d_fullres/fold_0/weights.safetensors"))


@pytest.mark.parametrize("options", [["--network", "dual-path", "--cycles", 3], ["--early-stopping", "--loss", "ce"]])
def test_dropout_averages_and_the_best_weights_outlive_an_interruption(dataset, monkeypatch, options):
    for name in ("whole", "broken"):
        ok("plan", dataset, "-w", name, "--time", "20s", *options)
    ok("train", "--fold", 0, "-w", "whole", "--steps", 10)
    at_calls(monkeypatch, trainer.Trainer, "step", [7], lambda *_: signal.raise_signal(signal.SIGINT))
    assert [run("train", "--fold", 0, "-w", "broken", "--steps", 10).code for _ in range(2)] == [130, 0]
    assert all(torch.equal(tensor, weights("broken")[name]) for name, tensor in weights("whole").items())


def spy_on_steps(monkeypatch):
    """Each step's rate, and the first kernel after it."""
    seen, step = [], trainer.Trainer.step

    def spying(self, batch, rate, done):
        loss = step(self, batch, rate, done)
        seen.append((rate, next(self.network.parameters()).detach().clone()))
        return loss

    monkeypatch.setattr(trainer.Trainer, "step", spying)
    return seen


FIRST = "encoder.stages.0.0.convs.0.conv.weight"


def test_a_cyclic_run_ends_on_the_mean_of_its_minima(dataset, monkeypatch):
    ok("plan", dataset, "-w", "w", "--time", "20s", "--cycles", 3)
    seen = spy_on_steps(monkeypatch)
    ok("train", "--fold", 0, "-w", "w", "--steps", 40)
    rates = [rate for rate, _ in seen] + [1]
    minima = [n for n in range(1, 40) if rates[n - 1] > rates[n] < rates[n + 1]]
    assert minima == [23, 31, 39]
    assert torch.allclose(weights("w")[FIRST], torch.stack([seen[n][1] for n in minima]).mean(0), atol=1e-6)


def test_early_stopping_ends_on_the_best_weights_for_cases_that_it_never_trains_on(dataset, monkeypatch):
    ok("plan", dataset, "-w", "w", "--time", "20s", "--early-stopping")
    seen, losses, samplers = spy_on_steps(monkeypatch), iter([5, 4, 1, 2, 2, 3, 2, 2, 2]), {}
    monkeypatch.setattr(trainer.Trainer, "loss_on", lambda self, batches, done: next(batches) and next(losses))
    at_calls(monkeypatch, Sampler, "crops", range(99), lambda self, step: samplers.update({self: self._cases}))
    assert "Stopping early at step 18" in ok("train", "--fold", 0, "-w", "w", "--steps", 40)
    assert torch.equal(weights("w")[FIRST], seen[5][1])
    trained, *others = map(set, samplers.values())  # the held-out case, and those of the validation curve
    assert sorted(map(len, (trained, *others))) == [1, 2, 3]
    assert len(trained.union(*others)) == 6


def test_plain_cross_entropy_is_never_negative(dataset):
    ok("plan", dataset, "-w", "w", "--time", "20s", "--loss", "ce")
    ok("train", "--fold", 0, "-w", "w", "--steps", 40)
    assert 0 < read("w/models/3d_fullres/fold_0/curves.json")["series"]["loss"][-1][1] < 0.1


@pytest.mark.parametrize("level", ["50%", "auto"])
def test_compartments_learn_what_only_the_height_tells(level):
    """Balls that look alike are label 1 below the brightest level, and 2 above it."""
    for number in range(4):
        halves = [balls(2 * number + half) for half in (0, 1)]
        image = np.concatenate([image for image, _ in halves], 2)
        image[:3, :, 15:17] = 900
        save(Path(f"data/images/{number}.nii"), image)
        labels = np.concatenate([(labels > 0) * value for value, (_, labels) in enumerate(halves, 1)], 2)
        save(Path(f"data/labels/{number}.nii"), labels.astype(np.uint8))
    ok("plan", "data", "-w", "w", "--time", "20s", "--network", "dual-path", "--compartments", level)
    ok("train", "--fold", 0, "-w", "w", "--steps", 70)
    assert read("w/models/3d_fullres/fold_0/outcome.json")["dice"] > 0.85
    assert {name.split(".")[0] for name in weights("w")} == {"lower", "upper"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--compartments", "40"], "is no level"),
        (["--cycles", 2, "--early-stopping"], "Give one"),
        (["--bias-correction"], "these scans are CT"),
        (["--network", "attention"], "attention-unet"),
    ],
)
def test_wrong_options_give_their_cause(dataset, options, cause):
    assert cause in refused("plan", dataset, *options)
