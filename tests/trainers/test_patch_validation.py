"""The validation Dice along a run, which must change nothing."""

import shutil
from pathlib import Path

import pytest

from autoseg.plans.plan import Forecast
from autoseg.trainers import loop, patch_validation
from autoseg.trainers.trainer import Trainer
from tests.commands.test_faults import at_calls
from tests.helpers import ok, read
from tests.trainers.test_gpu import plan, validate_every

FOLD = "models/3d_fullres/fold_0"


def curve(fold):
    return read(Path(fold, "curves.json"))["series"].get("validation Dice")


def test_the_curve_ends_near_the_folds_dice(trained):
    steps, dices = zip(*curve(trained / FOLD), strict=True)
    assert steps == (20, 40, 60, 80)
    assert dices[0] < dices[-1] == pytest.approx(read(trained / FOLD / "outcome.json")["dice"], abs=0.05)


@pytest.mark.parametrize("name", ["3d_lowres", "3d_cascade_fullres", "3d_candidate"])
def test_so_does_that_of_each_stage(cascades, name):
    fold = cascades / f"models/{name}/fold_0"
    assert curve(fold)[-1][1] == pytest.approx(read(fold / "outcome.json")["dice"], abs=0.1)


def test_it_changes_no_weight_and_resumes(monkeypatch):
    """With batch norm and dropout, whose state and random numbers a careless look would change."""
    monkeypatch.setattr("autoseg.runtime.machine.is_available", lambda kind: kind == "cpu")
    plan("--network", "dual-path")
    for name in ("without", "whole"):
        shutil.copytree("w", name)
    train = "train", "--fold", 0, "--steps", 4, "--config", "3d_fullres", "-w"
    ok(*train, "without")
    validate_every(1, monkeypatch)
    ok(*train, "whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "next_save_after", lambda *_: 0)
        at_calls(patch, Trainer, "step", [3], lambda *_: 1 / 0)
        ok(*train, "w", "--debug")
    assert "at step 2" in ok(*train, "w")
    assert len({Path(name, FOLD, "weights.safetensors").read_bytes() for name in ("without", "whole", "w")}) == 1
    assert curve(f"without/{FOLD}") is None
    assert len(curve(f"w/{FOLD}")) == 4
    assert curve(f"w/{FOLD}") == curve(f"whole/{FOLD}")


@pytest.mark.parametrize(
    ("steps", "seconds", "case_seconds"), [(80, 10, 0.01), (500, 120, 2), (9000, 1800, 3), (250_000, 40_000, 5)]
)
def test_the_schedule_keeps_within_its_share(steps, seconds, case_seconds):
    forecast = Forecast.model_construct(steps=steps, total_seconds=seconds)
    schedule = patch_validation.schedule_patches(dict.fromkeys(range(8), ""), forecast, 0, case_seconds)
    points = steps // schedule.interval
    assert 4 <= points <= 100
    # Scoring a batch is a forward pass, which is a third of a step.
    assert len(schedule.cases) * case_seconds / seconds + points * schedule.batches / 3 / steps < 0.03
    assert patch_validation.schedule_patches({0: ""}, forecast, 0, 0.03 * seconds) is None
    assert patch_validation.schedule_patches({}, forecast, 0, case_seconds) is None
