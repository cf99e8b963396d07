import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from autoseg.inference.predictor import CasePredictor
from autoseg.trainers import trainer
from tests.helpers import balls, dice, load, ok, read, refused, save, write

CASCADE, CANDIDATE = "3d_cascade_fullres", "3d_candidate"


def fold(name, workspace="runs/balls"):
    return Path(workspace, "models", name, "fold_0")


def weights(name, workspace="runs/balls"):
    return (fold(name, workspace) / "weights.safetensors").read_bytes()


def predicted(image, *options):
    text = ok("predict", "-i", save(Path("new.nii.gz"), image), "-o", "masks", "--overwrite", *options)
    return load("masks/new.nii.gz"), text


@pytest.fixture
def workspace(cascades, tmp_path):
    return shutil.copytree(cascades, tmp_path / "runs" / "balls")


@pytest.mark.parametrize("name", ["3d_lowres", CASCADE, CANDIDATE])
def test_each_3d_stage_learns_and_predicts_as_it_validated(workspace, name):
    image, truth = balls(99, values=(205, 850))
    mask = predicted(image, "--config", name)[0]
    least = 0.7 if name == "3d_lowres" else 0.9
    assert min(dice(mask == value, truth == value) for value in (205, 850)) > least
    for path in (fold(name) / "validation").iterdir():
        image = load(Path(read(workspace / "plan.json")["dataset"], "images", path.name))
        assert np.array_equal(predicted(image, "--config", name)[0], load(path))


def test_both_cascades_improve_on_the_coarse_stage_that_they_share(workspace):
    coarse, *fine = (read(fold(name) / "outcome.json")["dice"] for name in ("3d_lowres", CASCADE, CANDIDATE))
    assert min(fine) > coarse
    assert not (workspace / "set-aside").exists()
    assert read(fold(CASCADE) / "model.json")["parent"] == read(fold(CANDIDATE) / "model.json")["parent"]


def test_the_candidate_stage_skips_tiles_and_reports_its_recall(workspace):
    assert read(fold(CANDIDATE) / "outcome.json")["searched"]["recall"] > 0.99
    image, truth = balls(99, values=(205, 850))
    wide = np.pad(image, [(0, 70), (0, 70), (0, 0)], constant_values=-300)
    mask, text = predicted(wide, "--config", CANDIDATE)
    tiles, sweep = map(int, re.search(r"region took (\d+) of a full sweep's (\d+)", text).groups())
    assert tiles < sweep / 3
    assert dice(mask > 0, np.pad(truth, [(0, 70), (0, 70), (0, 0)]) > 0) > 0.7


def test_a_coarse_stage_that_misses_the_training_labels_has_the_whole_body_learnt_and_searched(dataset):
    ok("plan", dataset, "-w", "runs/balls", "--time", "20s")
    ok("train", "--fold", 0, "--config", "3d_lowres", "--steps", 1)
    tensors = safetensors.torch.load_file(fold("3d_lowres") / "weights.safetensors")
    for name, tensor in tensors.items():
        if "seg_layers" in name and name.endswith("bias"):
            tensor[0] = 1000
    safetensors.torch.save_file(tensors, fold("3d_lowres") / "weights.safetensors")
    assert "whole body" in ok("train", "--fold", 0, "--config", CANDIDATE, "--steps", 60)
    image, truth = balls(99)
    mask, _ = predicted(image, "--config", CANDIDATE)
    assert dice(mask > 0, truth > 0) > 0.85


def test_rstn_serves_the_smallest_label_or_the_one_named(dataset):
    write(dataset / "dataset.json", {"labels": {"background": 0, "outer shell": 1, "core": 2}})
    ok("plan", dataset, "-w", "runs/balls", "--time", "20s")
    assert "of iteration" in ok("train", "--fold", 0, "--config", "rstn", "--steps", 150)
    assert list(read(fold("rstn") / "validation.json")["labels"]) == ["2"]
    image, truth = balls(99)
    mask, text = predicted(image)
    assert "'core' alone" in text
    assert np.unique(mask).tolist() == [0, 2]
    assert dice(mask == 2, truth == 2) > 0.85

    assert "Did you mean 'core'" in refused("train", "--fold", 0, "--config", "rstn", "--label", "cor")
    assert "--label is for" in refused("train", "--fold", 0, "--label", "core")
    ok("train", "--fold", 0, "--config", "rstn", "--label", "Outer_Shell", "--steps", 3)
    assert list(read(fold("rstn") / "validation.json")["labels"]) == ["1"]
    assert "already trained" in ok("train", "--fold", 0, "--config", "rstn", "--label", 1, "--steps", 3)


@pytest.mark.parametrize("name", [CASCADE, CANDIDATE, "3d_refine", "rstn"])
@pytest.mark.on_the_cpu
def test_no_stage_trains_on_a_case_that_its_fold_validates(dataset, name):
    """Other validation cases leave every weight as it was, though another fold's coarse stage has learnt them."""
    ok("plan", dataset, "-w", "runs/balls", "--time", "20s")
    ok("train", "--fold", 1, "--config", "3d_lowres", "--steps", 3)
    stages = [name] + ["3d_lowres"] * (name != "rstn")
    ok("train", "--fold", 0, "--config", name, "--steps", 8)
    before, split = list(map(weights, stages)), read("runs/balls/splits.json")[0]
    for seed, (cases, same) in enumerate(((split["val"], True), (split["train"], False))):
        for number, case in enumerate(cases):
            for folder, array in zip(("images", "labels"), balls(50 + 10 * seed + number), strict=True):
                save(dataset / f"{folder}/{case}.nii.gz", array)
        assert "differs in data" in ok("train", "--fold", 0, "--config", name, "--steps", 8)
        assert [weights(stage) == old for stage, old in zip(stages, before, strict=True)] == [same] * len(stages)


@pytest.mark.parametrize("name", [CASCADE, CANDIDATE, "3d_refine", "rstn"])
def test_regions_an_ignore_label_and_two_channels_pass_through_every_cascade(dataset, name):
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    description = {"channel_names": {"0": "T1", "1": "T2"}, "labels": labels, "regions_class_order": [1, 2]}
    write(dataset / "dataset.json", description)
    for path in (dataset / "labels").iterdir():
        partial, image = load(path).copy(), load(dataset / "images" / path.name)
        partial[:, :, ::4] = 3
        save(path, partial)
        save(dataset / "images" / path.name, np.stack([image, -image], -1))
    ok("plan", dataset, "-w", "runs/balls", "--time", "20s")
    ok("train", "--fold", 0, "--config", name, "--steps", 70, *["--label", "whole"] * (name == "rstn"))
    image, truth = balls(99)
    assert dice(predicted(np.stack([image, -image], -1))[0] > 0, truth > 0) > 0.8


def test_a_stage_whose_parent_was_retrained_is_stale_until_it_is_retrained(workspace):
    ok("select")
    text = ok("train", "--fold", 0, "--config", "3d_lowres", "--steps", 2)
    assert f"{CANDIDATE} and {CASCADE} stale" in text
    image = save(Path("new.nii.gz"), balls(99)[0])
    assert "is stale" in refused("predict", "-i", image, "-o", "masks", "--config", CASCADE)
    assert ok("status").count("  stale  ") == 2
    assert "left out: it is stale" in ok("select")
    assert list(read(workspace / "selection.json")["candidates"]) == ["3d_lowres"]

    coarse = weights("3d_lowres")
    assert "is stale" in ok("train", "--fold", 0, "--config", CASCADE, "--steps", 60)
    assert weights("3d_lowres") == coarse  # the user's own, however short
    ok("predict", "-i", image, "-o", "masks", "--config", CASCADE)


def test_the_coarse_stage_of_a_trial_is_not_kept_for_a_real_run(dataset):
    ok("plan", dataset, "-w", "runs/balls", "--time", "20s")
    ok("train", "--fold", 0, "--config", CASCADE, "--steps", 1)
    ok("train", "--fold", 0, "--config", CANDIDATE, "--steps", 8)
    assert read(fold("3d_lowres") / "outcome.json")["steps"] == 8


@pytest.mark.on_the_cpu
def test_the_stages_share_the_time_however_often_they_are_stopped(dataset, monkeypatch):
    """On a clock that each step moves by ten seconds, and nothing else does."""
    ok("plan", dataset, "-w", "runs/balls", "--time", "300s")
    clock, steps, step = [0.0], [0], trainer.Trainer.step

    def slow(self, *arguments):
        clock[0] += 10
        steps[0] += 1
        if steps[0] in (4, 9, 20):
            signal.raise_signal(signal.SIGTERM)
        return step(self, *arguments)

    monkeypatch.setattr(trainer.Trainer, "step", slow)
    for name in ("time.monotonic", "autoseg.cli.train.monotonic", "autoseg.workflows.stages.monotonic"):
        monkeypatch.setattr(name, lambda: clock[0])
    for _ in range(3):
        assert "Stopped and saved" in refused("train", "--fold", 0, "--config", CANDIDATE)
        assert f"Next: autoseg train --fold 0 --config {CANDIDATE}\n" in ok("status")
        clock[0] += 5000
    ok("train", "--fold", 0, "--config", CANDIDATE)
    coarse, fine = (read(fold(name) / "outcome.json") for name in ("3d_lowres", CANDIDATE))
    assert (coarse["seconds"], fine["seconds"], steps[0]) == (120, 300, pytest.approx(30, abs=1))
    assert "already trained" in ok("train", "--fold", 0, "--config", "3d_lowres")

    ok("train", "--fold", 0, "--config", CASCADE)  # with no stage missing, all the time is its own
    assert read(fold(CASCADE) / "outcome.json")["steps"] == 30


def test_a_time_too_short_for_both_stages_is_refused_before_either_starts(dataset):
    ok("plan", dataset, "-w", "runs/balls", "--time", "9s")
    assert "The least that would do" in refused("train", "--fold", 0, "--config", CASCADE)
    assert not fold("3d_lowres").exists()
    assert "Planning again" in refused("train", "--fold", 0, "--config", CASCADE, "--time", "8s")


def test_folds_make_an_ensemble_however_long_their_coarse_stages_trained(dataset):
    ok("plan", dataset, "-w", "runs/balls", "--time", "20s")
    ok("train", "--fold", 0, "--config", "3d_lowres", "--steps", 5)
    ok("train", "--fold", "0,1", "--config", CASCADE, "--steps", 2)
    assert "folds 0, 1" in predicted(balls(99)[0], "--config", CASCADE)[1]


def test_rstn_times_a_real_case_and_leaves_validation_that_long(dataset, monkeypatch):
    """On a clock that a step moves by one second and a prediction by five."""
    ok("plan", dataset, "-w", "runs/balls", "--time", "60s")
    clock = [0.0]

    def taking(seconds, function):
        def slow(*arguments):
            clock[0] += seconds
            return function(*arguments)

        return slow

    monkeypatch.setattr(trainer.Trainer, "step", taking(1, trainer.Trainer.step))
    monkeypatch.setattr(CasePredictor, "__call__", taking(5, CasePredictor.__call__))
    for name in ("time.monotonic", "autoseg.cli.train.monotonic"):
        monkeypatch.setattr(name, lambda: clock[0])
    ok("train", "--fold", 0, "--config", "rstn")
    assert clock[0] == pytest.approx(60, abs=2)
