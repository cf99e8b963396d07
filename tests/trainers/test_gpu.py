"""The code that only a GPU runs, on a pretend one."""

import shutil
from pathlib import Path

import pytest
import torch

from autoseg.runtime import probe
from autoseg.trainers import loop
from autoseg.trainers.patch_validation import PatchSchedule, PatchValidator
from autoseg.trainers.trainer import Trainer
from autoseg.workflows import stages
from tests.commands.test_faults import at_calls
from tests.helpers import LAPTOP, load, ok, plain_dataset, read, write
from tests.pretend_gpu import pretend_gpu

STEPS = 2


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr(probe, "measure", lambda kind, name: (LAPTOP.replace(kind=kind, channels_last=False), True))
    with pretend_gpu(monkeypatch) as kernels:
        yield kernels


@pytest.fixture
def waits(gpu, monkeypatch):
    """Where the host waited for the device, for each step that did not read the loss."""
    noted, take_step = [], loop._Loop._take_step

    def noting(*arguments):
        before = len(gpu.waits)
        take_step(*arguments)
        noted.append(gpu.waits[before:])

    monkeypatch.setattr(loop._Loop, "_take_step", noting)
    return noted


def plan(*options):
    """Plans with every augmentation on every patch."""
    ok("plan", plain_dataset(Path("data"), cases=5), "-w", "w", "--time", "40s", *options)
    stored = read("w/plan.json")
    for configuration in stored["configurations"].values():
        augmentation = configuration["recipe"]["augmentation"]
        augmentation |= {name: 1.0 for name, value in augmentation.items() if isinstance(value, float) and value <= 1}
        augmentation |= {"hosts": {"2": 1}} if len(configuration["patch_size"]) == 3 else {"pasting": 0}
        widths = configuration["network"]["features_per_stage"]
        widths[:] = [4] * len(widths)
    write("w/plan.json", stored)
    return stored


def validate_every(steps, monkeypatch):
    """Takes the validation Dice that often, which a run this short could not afford."""
    monkeypatch.setattr(stages, "schedule_patches", lambda cases, *_: PatchSchedule(dict(cases), 1, steps))


def train_and_predict(name):
    ok("train", "-w", "w", "--fold", 0, "--config", name, "--steps", STEPS, "--device", "cuda")
    ok("predict", "-w", "w", "--config", name, "-i", "data/images/case0.nii.gz", "-o", name, "--device", "cuda")
    assert load(f"{name}/case0.nii.gz").shape == (24, 22, 16)


def test_the_pretend_device_is_as_strict_as_a_real_one(gpu):
    tensor = torch.ones(3, device="cuda")
    with pytest.raises(AssertionError, match="mixes"):
        tensor + torch.ones(3)
    with pytest.raises(AssertionError, match="numpy"):
        tensor.numpy()
    torch.ones(3).to("cuda", non_blocking=True)
    assert not gpu.waits
    _ = float(tensor.sum()), tensor.tolist(), tensor[[0]], tensor[tensor > 0], tensor.new_tensor([1])
    assert len(gpu.waits) == 5


def test_every_configuration_trains_without_waiting_and_predicts(gpu, waits, monkeypatch):
    assert loop._STEPS_PER_LOOK["cuda"] >= 10
    validate_every(STEPS, monkeypatch)
    dice, waits_for_dice = PatchValidator.dice, []

    def noting(validator):
        before, value = len(gpu.waits), dice(validator)
        waits_for_dice.append(len(gpu.waits) - before)
        return value

    monkeypatch.setattr(PatchValidator, "dice", noting)
    for name in plan()["configurations"]:
        waits.clear()
        train_and_predict(name)
        assert waits
        assert not any(waits), (name, waits)
        assert len(read(f"w/models/{name}/fold_0/curves.json")["series"]["validation Dice"]) == 1
    assert set(waits_for_dice) == {1}
    ok("select", "-w", "w", "--device", "cuda")
    ok("export", "-w", "w", "-o", "model.zip")


@pytest.mark.parametrize("options", [("--preset", "resenc-m"), ("--compartments", "50%", "--cycles", 2)])
def test_so_do_the_other_recipes(waits, options):
    train_and_predict(plan(*options)["default"])
    assert waits == [[]] * STEPS


def test_a_checkpoint_from_the_background_resumes_to_the_same_weights(gpu, monkeypatch):
    name = plan()["default"]
    shutil.copytree("w", "whole")
    train = "train", "--fold", "all", "--steps", 4, "--device", "cuda", "-w"
    ok(*train, "whole")
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(loop, "next_save_after", lambda *_: 0)

        def fail(*_):
            raise SystemError

        at_calls(patch, Trainer, "step", [5], fail)  # after two steps that try the memory
        ok(*train, "w", "--debug")
    assert "at step 2" in ok(*train, "w")
    first, second = (Path(space, "models", name, "fold_all/weights.safetensors") for space in ("w", "whole"))
    assert first.read_bytes() == second.read_bytes()
