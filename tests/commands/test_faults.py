"""Kills, full disks, dead workers and diverging runs lose nothing."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from autoseg.core import stopping
from autoseg.storage.workspace import Workspace
from autoseg.trainers import sampling, trainer
from tests.helpers import MASKS, ok, read, refused

FOLD = Path("models/3d_fullres/fold_0")
TRAIN = ("train", "--fold", 0, "--steps", 8, "-w")


def weights(workspace):
    return (workspace / FOLD / "weights.safetensors").read_bytes()


@pytest.fixture
def unbroken(dataset, monkeypatch):
    """The weights of a run that is left alone. `w` is planned alike, and saves at every step."""
    for name in ("whole", "w"):
        ok("plan", dataset, "--time", "20s", "-w", name)
    ok(*TRAIN, "whole")
    monkeypatch.setattr(stopping, "CHECKPOINT_SECONDS", (0, 0))
    return weights(Path("whole"))


def at_calls(monkeypatch, owner, name, numbers, fault):
    original, calls = getattr(owner, name), itertools.count(1)

    def faulty(*arguments):
        if next(calls) in numbers:
            fault(*arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, name, faulty)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_commands_killed_at_random_moments_end_as_if_left_alone(dataset):
    def commands(name, patience):
        return [
            (["plan", str(dataset), "--time", "20s", "-w", name], 0.1 * patience),
            (["train", "--fold", "0", "--steps", "150", "-w", name], 0.5 * patience),
            (["select", "-w", name], 0.15 * patience),
            (["predict", "-i", str(dataset / "images"), "-o", f"{name}/masks", "-w", name], 0.15 * patience),
        ]

    ok("plan", dataset, "-w", "measuring")  # the processes find the device's speed stored
    script = Path(__file__).with_name("killer.py")
    arguments = json.dumps(commands("whole", 0) + commands("killed", 1))
    result = subprocess.run([sys.executable, script, arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads(result.stdout.splitlines()[-1])[5] >= 10
    assert "Resuming" in result.stderr
    assert weights(Path("killed")) == weights(Path("whole"))
    for path in Path("whole/masks").glob(MASKS):
        assert Path("killed/masks", path.name).read_bytes() == path.read_bytes()
    assert list(Path("killed").rglob(".partial-*")) == []


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_gives_a_message_and_keeps_the_checkpoint(unbroken, monkeypatch, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        at_calls(patch, trainer.Trainer, "step", [5], lambda *_: patch.setattr(os, "fsync", fail))
        assert f"checkpoint.safetensors cannot be written: {os.strerror(number)}" in refused(*TRAIN, "w")
        assert "cannot be written" in refused("predict", "-i", "data/images", "-o", "masks", "-w", "whole")
    assert not list(Path().rglob(".partial-*"))
    assert "at step 4" in ok(*TRAIN, "w")
    assert weights(Path("w")) == unbroken


def test_a_dead_worker_ends_the_run_with_its_cause(unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        at_calls(patch, sampling.Sampler, "crops", [3], lambda *_: 1 / 0)
        assert "ZeroDivisionError" in refused(*TRAIN, "w")
    with monkeypatch.context() as patch:
        patch.setattr(sampling, "_HELD_BYTES", 0)
        at_calls(patch, sampling.Sampler, "crops", [3], lambda *_: shutil.rmtree("w/cache"))
        assert "has gone" in refused(*TRAIN, "w")
    ok(*TRAIN, "w")
    assert weights(Path("w")) == unbroken


@pytest.mark.parametrize("step", [1, 5])
def test_a_loss_that_is_once_not_finite_costs_nothing(unbroken, monkeypatch, step):
    at_calls(monkeypatch, trainer.Trainer, "step", [step], lambda _, batch, *rest: batch.images.fill_(torch.nan))
    assert f"Going back to step {step - 1}" in ok(*TRAIN, "w")
    assert weights(Path("w")) == unbroken


def test_a_loss_that_stays_so_stops_the_run_at_its_last_good_state(unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        at_calls(patch, trainer.Trainer, "step", range(5, 99), lambda _, batch, *rest: batch.images.fill_(torch.nan))
        assert "even at 0.125 of the learning rate" in refused(*TRAIN, "w")
    ok(*TRAIN, "w")
    assert weights(Path("w")) == unbroken


def test_a_fold_that_is_being_trained_is_refused_and_another_is_not(workspace):
    with Workspace(workspace).lock("3d_fullres-fold_1"):
        assert "Another process is training" in refused("train", "--fold", 1, "--steps", 2)
        ok("train", "--fold", 2, "--steps", 2)
    assert read(workspace / "models/3d_fullres/fold_2/outcome.json")["steps"] == 2
