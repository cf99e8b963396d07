import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from autoseg.storage.workspace import Workspace
from autoseg.trainers import loop, trainer
from tests.helpers import balls, dice, load, ok, plain_dataset, read, refused, run, save, write

FOLD = Path("models/3d_fullres/fold_0")


def weights(workspace):
    return (workspace / FOLD / "weights.safetensors").read_bytes()


def test_a_fold_learns_and_is_validated_on_the_original_grids(trained):
    scores = read(trained / FOLD / "validation.json")
    assert sorted(scores["cases"]) == read(trained / "splits.json")[0]["val"]
    assert min(label["dice"] for label in scores["labels"].values()) > 0.9
    for case, expected in scores["cases"].items():
        mask, truth = (
            load(trained / FOLD / f"validation/{case}.nii.gz"),
            load(trained.parent / f"balls/labels/{case}.nii.gz"),
        )
        assert dice(mask == 850, truth == 850) == pytest.approx(expected["labels"]["850"]["dice"])


def test_a_model_holds_no_case_names_or_paths(trained):
    text = (trained / FOLD / "model.json").read_text()
    assert "case" not in text
    assert "/" not in text


def test_a_finished_fold_is_left_alone_or_set_aside(workspace):
    before = weights(workspace)
    assert "already trained" in ok("train", "--fold", 0, "--steps", 80)
    ok("plan", workspace.parent.parent / read(workspace / "plan.json")["dataset"], "--time", "5m")
    assert weights(workspace) == before
    ok("train", "--fold", 0, "--steps", 2)
    assert weights(workspace) != before
    assert [path.read_bytes() for path in workspace.glob("set-aside/*/*/weights.safetensors")] == [before]


@pytest.mark.parametrize("preset", ["auto", "nnunet"])
def test_an_interrupted_run_ends_on_the_weights_of_an_unbroken_one(dataset, monkeypatch, preset):
    for name in ("whole", "broken", "other"):
        ok("plan", dataset, "-w", name, "--preset", preset, "--time", "1m")
    ok("train", "--fold", 0, "-w", "whole", "--steps", 6, "--seed", 3)
    ok("train", "--fold", 0, "-w", "other", "--steps", 6, "--seed", 4)
    step, calls = trainer.Trainer.step, itertools.count()

    def interrupted(self, *arguments):
        if next(calls) in (1, 4):
            signal.raise_signal(signal.SIGINT)
        return step(self, *arguments)

    monkeypatch.setattr(trainer.Trainer, "step", interrupted)
    codes = [run("train", "--fold", 0, "-w", "broken", "--steps", 6, "--seed", 3).code for _ in range(3)]
    assert codes == [130, 130, 0]
    assert next(calls) == 6
    assert weights(Path("broken")) == weights(Path("whole")) != weights(Path("other"))


def test_a_killed_run_resumes_with_the_same_command(dataset):
    ok("plan", dataset, "--time", "20s")
    command = ["train", "--fold", "0", "--steps", "100000"]
    checkpoint = Path("runs/data") / FOLD / "checkpoint.safetensors"
    with subprocess.Popen([sys.executable, "-m", "autoseg", *command, "--device", "cpu"]) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.1)
        assert "Another process is training" in refused(*command)
        process.kill()
    with subprocess.Popen([sys.executable, "-m", "autoseg", *command], stderr=subprocess.PIPE, text=True) as process:
        resumed = next((line for line in process.stderr if "Resuming" in line), "")
        process.kill()
    assert "at step" in resumed


def test_the_time_is_summed_over_resumed_runs(dataset, monkeypatch):
    """On a clock that each step moves by ten seconds, and nothing else does."""
    ok("plan", dataset, "--time", "20s")
    clock, step = [0.0], trainer.Trainer.step

    def slow(self, *arguments):
        clock[0] += 10
        if clock[0] == 80:
            signal.raise_signal(signal.SIGTERM)
        return step(self, *arguments)

    monkeypatch.setattr(trainer.Trainer, "step", slow)
    for name in ("time.monotonic", "autoseg.cli.train.monotonic"):
        monkeypatch.setattr(name, lambda: clock[0])
    assert "saved at step 8" in refused("train", "--fold", 0, "--time", "200s")
    clock[0] += 5000
    ok("train", "--fold", 0, "--time", "200s")
    outcome = read(Path("runs/data") / FOLD / "outcome.json")
    assert (outcome["steps"], outcome["seconds"]) == (20, 200)


def test_a_fold_never_reads_its_validation_cases_to_train(dataset):
    ok("plan", dataset, "--time", "20s")
    ok("train", "--fold", 0, "--steps", 3)
    before = weights(Path("runs/data"))
    split = read("runs/data/splits.json")[0]
    for seed, (cases, same) in enumerate(((split["val"], True), (split["train"], False))):
        for case in cases:
            save(dataset / f"images/{case}.nii.gz", balls(50 + 10 * seed + int(case[4:]))[0])
        assert "differs in data" in ok("train", "--fold", 0, "--steps", 3)
        assert (weights(Path("runs/data")) == before) == same  # so the cache is never stale, either


def test_a_damaged_cache_is_made_again(workspace):
    for path in workspace.glob("cache/*/*.safetensors"):
        path.write_bytes(path.read_bytes()[:500])
    assert "took 2 steps" in ok("train", "--fold", 1, "--steps", 2)


def test_a_plan_for_a_gpu_is_made_again_on_a_cpu_unless_it_was_edited(dataset):
    ok("plan", dataset, "--device", "cuda", "--gpu-memory", "24GB")
    plan = read("runs/data/plan.json")
    assert plan["length"]["steps"] == 250_000
    ok("plan", dataset, "--device", "cuda", "-w", "edited")
    assert "Planning again" in ok("train", "--fold", 0, "--steps", 1)
    assert read("runs/data/plan.json")["budget"]["device"]["kind"] == "cpu"
    assert "is kept because training has begun" in refused("train", "--fold", 1, "--time", "1s")

    plan["configurations"]["3d_fullres"]["batch_size"] = 1
    write("edited/plan.json", plan)
    assert "Planning again" not in ok("train", "--fold", 0, "--steps", 1, "-w", "edited")
    assert read(Path("edited") / FOLD / "model.json")["configuration"]["batch_size"] == 1


def test_two_cases_train_only_as_fold_all(tmp_path):
    assert "--fold all" in ok("plan", plain_dataset(tmp_path / "two", cases=2), "--time", "20s")
    assert "too few cases" in refused("train", "--fold", 0)
    ok("train", "--fold", "all", "--steps", 2)
    assert "fold all" in ok("predict", "-i", "two/images", "-o", "masks")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--fold", "7"], "folds are 0 to 4"),
        (["--fold", "first"], "names no folds"),
        (["--fold", "0", "--config", "3d_fulres"], "Did you mean '3d_fullres'"),
        (["--fold", "0", "--time", "1s"], "The least that would do"),
        (["--fold", "0", "--time", "1m", "--steps", "5"], "not both"),
        (["--fold", "0", "--device", "cuda"], "finds no cuda device"),
        (["--fold", "0", "-w", "elsewhere"], "holds no plan.json"),
    ],
)
def test_wrong_arguments_give_their_cause_and_lose_nothing(workspace, arguments, cause):
    assert cause in refused("train", *arguments)
    assert Workspace(workspace).run("3d_fullres", "0").finished


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda plan: plan["configurations"]["2d"].update(patch_size=[21, 21]), "must be a multiple"),
        (lambda plan: plan["configurations"]["2d"].update(batchsize=4), "2d.batchsize"),
        (lambda plan: plan.update(format_version=2), "Upgrade autoseg"),
    ],
)
def test_a_wrongly_edited_plan_gives_its_cause(workspace, change, cause):
    plan = read(workspace / "plan.json")
    change(plan)
    write(workspace / "plan.json", plan)
    assert cause in refused("train", "--fold", 1)


def test_a_run_that_diverges_stops_without_a_model(dataset, monkeypatch):
    ok("plan", dataset, "--time", "20s")
    monkeypatch.setattr(loop, "rate_factor", lambda *_: 1e30)
    assert "diverged" in refused("train", "--fold", 0, "--steps", 5)
    assert "no finished fold" in refused("predict", "-i", dataset / "images", "-o", "masks")


def test_regions_are_learnt_from_partly_labelled_scans(dataset):
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    write(dataset / "dataset.json", {"labels": labels, "regions_class_order": [1, 2]})
    for path in (dataset / "labels").iterdir():
        partial = load(path).copy()
        partial[:, :, ::2] = 3
        save(path, partial)
    ok("plan", dataset, "--time", "20s", "--network", "resenc")
    ok("train", "--fold", 0, "--steps", 80)
    image, truth = balls(99)
    ok("predict", "-i", save(Path("new.nii.gz"), image), "-o", "masks")
    mask = load("masks/new.nii.gz")
    assert dice(mask > 0, truth > 0) > 0.85
    assert dice(mask == 2, truth == 2) > 0.8
    assert read(Path("runs/data") / FOLD / "validation.json")["regions"]["whole"]["dice"] > 0.9

    write(dataset / "dataset.json", {"labels": dict(reversed(labels.items())), "regions_class_order": [1, 2]})
    ok("plan", dataset, "--time", "20s", "--network", "resenc")
    assert "differs in labels and" in ok("train", "--fold", 0, "--steps", 1)


def test_colour_photographs_with_binary_masks(tmp_path):
    for folder in ("images", "labels"):
        (tmp_path / "photos" / folder).mkdir(parents=True)
    for number in range(6):
        image, labels = balls(number, (40, 32))
        grey = ((image + 200) // 3).astype(np.uint8)
        Image.fromarray(np.stack([grey, 255 - grey, grey], -1)).save(f"photos/images/{number}.jpg", quality=98)
        Image.fromarray(labels > 0).convert("1" if number % 2 else "L").save(f"photos/labels/{number}.png")
    ok("plan", "photos", "--time", "20s")
    ok("train", "--fold", 0, "--steps", 60)
    ok("predict", "-i", "photos/images", "-o", "masks")
    assert np.unique(Image.open("masks/0.png")).tolist() == [0, 255]
    ok("evaluate", "-p", "masks", "-r", "photos/labels", "--json", "scores.json")
    assert list(read("scores.json")["labels"]) == ["255"]
    assert read("scores.json")["mean"]["dice"] > 0.9

    Path("series").mkdir()
    Image.open("photos/images/0.jpg").convert("L").save("series/frame_0000.png")
    for number in (1, 2):
        Image.open(f"photos/images/{number}.jpg").save(f"series/frame_000{number}.png")
    assert "Wrote 1 mask " in ok("predict", "-i", "series/frame_0001.png", "-o", "one")
    assert "Wrote 3 masks" in ok("predict", "-i", "series", "-o", "three")


def test_volumes_can_be_learnt_slice_by_slice(dataset):
    ok("plan", dataset, "--time", "20s")
    ok("train", "--fold", 0, "--steps", 100, "--config", "2d")
    assert read("runs/data/models/2d/fold_0/validation.json")["mean"]["dice"] > 0.8
    assert "with 2d, fold 0" in ok("predict", "-i", dataset / "images/case0.nii.gz", "-o", "masks")


def test_single_slices_are_learnt_in_whichever_plane_they_lie():
    for number in range(9):
        for folder, array in zip(("images", "labels"), balls(number, (28, 28)), strict=True):
            save(Path(f"slices/{folder}/{number}.nii"), np.expand_dims(array, number % 3), np.diag([2, 2, 2, 1]))
    ok("plan", "slices", "--time", "20s")
    assert list(read("runs/slices/plan.json")["configurations"]) == ["2d"]
    ok("train", "--fold", "all", "--steps", 40)
    ok("predict", "-i", "slices/images", "-o", "masks")
    ok("evaluate", "-p", "masks", "-r", "slices/labels", "--json", "scores.json")
    assert min(case["mean"]["dice"] for case in read("scores.json")["cases"].values()) > 0.85
