import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

from autoseg import AutosegError
from autoseg.runtime.devices import Runtime
from autoseg.runtime.machine import processor_name
from autoseg.storage.workspace import Workspace
from autoseg.trainers import trial
from autoseg.workflows.project import open_project
from autoseg.workflows.replanning import _follow_memory
from tests.helpers import fingerprint, model_for, ok, plan_for, read, write


def torchrun(*arguments, processes=2):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1"
    return subprocess.Popen(
        [sys.executable, *launcher, f"--master-port={port}", "-m", "autoseg", *map(str, arguments), "--device=cpu"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        return process.communicate(timeout=200)[0]
    finally:
        process.terminate()


def planned(dataset, name="", batch_size=2, **recipe):
    """Every augmentation is likely, so that a few steps meet them all."""
    ok("plan", dataset, "-w", "team", "--time", "20s")
    plan = read("team/plan.json")
    plan["budget"]["device"]["name"] = f"{processor_name()}, 2 cores"
    if name:
        own = plan["configurations"][name]
        own["batch_size"] = batch_size
        own["recipe"] |= recipe
        own["recipe"]["augmentation"] |= dict.fromkeys(("noise", "blur", "gamma", "tone", "shading"), 0.7)
    write("team/plan.json", plan)


@pytest.mark.parametrize(
    ("name", "batch_size", "dice"),
    [
        ("3d_candidate", 2, {"batch_dice": True}),
        ("3d_fullres", 3, {"batch_dice": False}),
        ("3d_fullres", 4, {"lesion_dice": True}),
        ("rstn", 4, {"batch_dice": True}),
    ],
)
def test_two_processes_take_the_steps_of_one(dataset, name, batch_size, dice):
    planned(dataset, name, batch_size, **dice, optimiser="sgd", learning_rate=0.02, warmup_steps=0)
    if name == "3d_candidate":
        ok("train", "-w", "team", "--fold", 0, "--config", "3d_lowres", "--steps", 30)
    shutil.copytree("team", "alone")
    command = "train", "--fold", 0, "--config", name, "--steps"

    def weights(workspace):
        tensors = safetensors.torch.load_file(f"{workspace}/models/{name}/fold_0/weights.safetensors")
        return torch.cat([tensor.flatten() for tensor in tensors.values()])

    ok(*command, 1, "-w", "alone")
    start = weights("alone")
    ok(*command, 6, "-w", "alone")
    text = finish(process := torchrun(*command, 6, "-w", "team"))
    assert process.returncode == 0, text
    assert text.count("in 2 processes") == 1
    assert (weights("team") - weights("alone")).norm() < 0.01 * (weights("alone") - start).norm()


def test_a_team_stops_together_and_resumes_to_one_deadline(dataset):
    planned(dataset)
    command = "train", "-w", "team", "--fold", "0,1", "--time"
    process, checkpoint = torchrun(*command, "1h"), Path("team/models/3d_fullres/fold_0/checkpoint.safetensors")
    while not checkpoint.exists() and process.poll() is None:
        time.sleep(0.1)
    assert process.poll() is None, finish(process)
    next(p for p in psutil.Process(process.pid).children() if p.environ()["RANK"] == "1").send_signal(signal.SIGTERM)
    assert finish(process).count("Stopped and saved") == 1
    write(model := checkpoint.with_name("model.json"), read(model) | {"length": {"seconds": 9}})  # as if begun so
    text = finish(process := torchrun(*command, "9s"))
    assert process.returncode == 0, text
    assert "Resuming" in text
    assert len(list(Path("team").glob("models/3d_fullres/*/outcome.json"))) == 2


def test_more_processes_than_samples_are_refused(dataset):
    planned(dataset, "3d_fullres", 1)
    assert "which 2 processes cannot share" in finish(torchrun("train", "-w", "team", "--fold", 0))


@pytest.mark.parametrize("name", ["2d", "3d_cascade_fullres", "rstn"])
def test_the_trial_takes_a_real_step(name, monkeypatch):
    losses, step = [], trial.Trainer.step
    monkeypatch.setattr(trial.Trainer, "step", lambda *arguments: losses.append(step(*arguments)))
    trial.take_step(model_for(plan_for(fingerprint(), 60), name), Runtime("cpu", "fp32", True), 2)
    assert losses[0].isfinite()


def test_an_automatic_plan_shrinks_until_a_real_step_fits_and_another_is_refused(dataset, monkeypatch):
    answers = [None, None, 2**30]
    monkeypatch.setattr(trial, "peak_bytes", lambda *_: answers.pop(0) if answers else None)
    ok("plan", dataset, "-w", "gpu", "--gpu-memory", "8GB")
    project = open_project(Workspace(Path("gpu")))
    assert _follow_memory(project, "3d_fullres", project.plan.budget.device, 1).plan.budget.memory_gb == 4.5
    assert read("gpu/plan.json")["budget"]["memory_gb"] == 4.5
    ok("plan", dataset, "-w", "gpu", "--gpu-memory", "8GB", "--preset", "nnunet")
    with pytest.raises(AutosegError, match="smaller --gpu-memory"):
        _follow_memory(open_project(Workspace(Path("gpu"))), None, project.plan.budget.device, 1)
