"""A score is shown, and a fold is used, only while what it was made from still holds."""

import csv
import shutil
import signal
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest

import autoseg
from autoseg.trainers.trainer import Trainer
from autoseg.workflows import replanning
from tests.helpers import balls, load, ok, read, refused, save, write

FOLD = Path("runs/balls/models/3d_fullres/fold_0")
VALUES = (205, 850)
TRAIN = ("train", "--fold", 0, "--steps", 80)


@pytest.fixture
def data(workspace):
    """The dataset of `workspace`, as a copy that may be changed."""
    plan = read(workspace / "plan.json")
    copy = shutil.copytree(plan["dataset"], Path("balls").resolve())
    write(workspace / "plan.json", plan | {"dataset": str(copy)})
    return copy


def split(fold=0):
    return read("runs/balls/splits.json")[fold]


def add_case(data, name, seed):
    for folder, array in zip(("images", "labels"), balls(seed, values=VALUES), strict=True):
        save(data / folder / f"{name}.nii.gz", array)


def correct(path):
    mask = load(path).copy()
    mask[0, 0, 0] = VALUES[0]
    save(path, mask)


def card(*options):
    Path("model.zip").unlink(missing_ok=True)
    ok("export", "-o", "model.zip", *options)
    return zipfile.ZipFile("model.zip").read("README.md").decode()


def assert_no_score():
    status = autoseg.status()
    assert [(fold.state, fold.dice) for fold in status.folds] == [("outdated", None)]
    assert status.cross_validation is None
    assert not status.selection or status.selection.dice is None
    assert "| Dice |" not in card()
    assert "Dice of every case" not in autoseg.report().read_text()


@pytest.mark.parametrize(
    "description",
    [
        {"labels": {"organ": 850, "tumour": 205}},
        {"labels": {"organ": [205, 850], "tumour": [850]}, "regions_class_order": [205, 850]},
    ],
)
def test_labels_that_have_changed_their_meaning_are_planned_again(data, description):
    write(data / "dataset.json", {"labels": {"organ": 205, "tumour": 850}})
    ok("plan", data, "--time", "20s")
    assert autoseg.status().folds[0].state == "finished"  # they only got names
    write(data / "dataset.json", description)
    assert "autoseg plan" in refused(*TRAIN)
    assert autoseg.status().next_command.startswith("autoseg plan")


def test_a_validation_scan_that_became_a_copy_of_a_training_scan_is_refused(data):
    original = nibabel.load(data / f"images/{split()['train'][0]}.nii.gz")
    save(data / f"images/{split()['val'][0]}.nii.gz", original.get_fdata(dtype=np.float32))
    text = refused(*TRAIN)
    assert "same patient or scan" in text
    assert "autoseg plan" in text
    assert_no_score()


def test_a_leak_that_groups_reveal_takes_the_score_from_every_command_but_not_the_model(data):
    ok("select")
    Path("groups.csv").write_text(f"case,patient\n{split()['train'][0]},p\n{split()['val'][0]},p\n")
    ok("plan", data, "--time", "20s", "--groups", "groups.csv")
    assert_no_score()
    assert "no validated fold" in refused("select")
    assert "trained on" in ok("predict", "-i", data / "images/case0.nii.gz", "-o", "masks", "--quiet")


def test_folds_of_corrected_labels_or_other_splits_are_neither_ensembled_nor_pooled(data):
    ok("train", "--fold", 1, "--steps", 1)
    correct(data / f"labels/{split()['train'][0]}.nii.gz")
    ok("train", "--fold", 2, "--steps", 1)
    assert "with 3d_fullres, fold 2." in ok("predict", "-i", data / "images/case0.nii.gz", "-o", "masks")
    splits = read("runs/balls/splits.json")
    write("runs/balls/splits.json", [splits[0], splits[1], splits[3], splits[2]])
    ok("train", "--fold", 3, "--steps", 1)
    assert "Validation of 3d_fullres, fold 3," in autoseg.report().read_text()
    assert list(read("runs/balls/cross-validation.json")["cases"]) == splits[2]["val"]


def test_a_patient_that_the_starting_model_has_seen_is_not_scored(data):
    ok("export", "-o", "model.zip")
    seen = split()["train"][0]
    for name, seed in (("again", int(seen[4:])), ("later", 50), ("new", 51)):
        add_case(Path("other"), name, seed)
    for number in range(3):
        add_case(Path("other"), f"more{number}", 60 + number)
    for folder in ("images", "labels"):
        save(Path(f"other/{folder}/crop.nii.gz"), load(data / folder / f"{split()['train'][1]}.nii.gz")[2:, 5:-3, 4:-2])
    Path("groups.csv").write_text("case,patient\nagain,p\nlater,p\n")
    ok("plan", "other", "-w", "tuned", "--time", "20s", "--init", "model.zip", "--groups", "groups.csv")
    write("tuned/splits.json", [{"train": ["more0", "more1", "more2"], "val": ["again", "later", "crop", "new"]}])
    assert "Not scored" in ok("train", "-w", "tuned", "--fold", 0, "--steps", 1, "--quiet")
    ok("select", "-w", "tuned")
    assert list(autoseg.status(workspace="tuned").cross_validation.labels) == ["new"]

    # A model passes on what its own start had seen.
    ok("plan", data, "-w", "third", "--time", "20s", "--init", "tuned")
    write("third/splits.json", [{"train": split()["val"], "val": split()["train"]}])
    assert autoseg.train(0, workspace="third", steps=1)["0"].dice is None


def test_a_start_without_a_record_is_said_to_have_none(data):
    (FOLD / "provenance.json").unlink()
    assert "no record" in ok("plan", data, "-w", "tuned", "--time", "20s", "--init", FOLD, "--quiet")
    assert "no record" in ok("train", "-w", "tuned", "--fold", 1, "--steps", 1, "--quiet")
    assert "no record" in ok("status", "-w", "tuned")
    assert "no record" in card("-w", "tuned")


@pytest.fixture
def interrupt(monkeypatch):
    """Stops training after each of the steps whose numbers, counted over all commands, are added to the list."""
    stops, taken, step = [], [], Trainer.step

    def counting(self, *arguments):
        taken.append(None)
        if len(taken) in stops:
            signal.raise_signal(signal.SIGINT)
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", counting)
    return stops


@pytest.mark.on_the_cpu
def test_run_resumes_a_plan_that_training_made_again(dataset, monkeypatch, interrupt):
    def shrink(project, *_):
        smaller = replanning._plan_again(project, project.plan.budget.replace(seconds=50))
        return replanning._adopt(smaller, "a real step did not fit the GPU")

    interrupt += [1, 2]
    with monkeypatch.context() as patch:
        patch.setattr(replanning, "_follow_request", shrink)
        refused("run", dataset, "--time", "2m")
    assert "Resuming" in refused("run", dataset, "--time", "2m")
    assert not Path("runs/data/set-aside").exists()


def test_regions_are_the_score_in_every_command(dataset):
    write(dataset / "dataset.json", {"labels": {"ball": [1, 2]}, "regions_class_order": [1]})
    ok("plan", dataset, "--time", "20s")
    dice = autoseg.train(0, steps=25)["0"].dice
    fold = Path("runs/data/models/3d_fullres/fold_0")
    pairs = [(load(path) > 0, load(dataset / "labels" / path.name) > 0) for path in fold.glob("validation/*")]
    assert dice == pytest.approx(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))
    assert dice > 0.5
    write(fold / "outcome.json", read(fold / "outcome.json") | {"dice": 0.1})  # as the first release averaged it
    assert autoseg.status().folds[0].dice == pytest.approx(dice)
    assert autoseg.evaluate(fold / "validation", dataset / "labels").mean["dice"] == pytest.approx(dice)
    assert f"| mean | {dice:.3f} |" in card()
    assert autoseg.select().candidates["3d_fullres"] == pytest.approx(dice, abs=1e-6)


def test_the_card_the_report_and_status_give_the_score_of_what_predict_does(data):
    write(data / "dataset.json", {"labels": {"liver": 205, "spleen": 850}})
    ok("plan", data, "--time", "20s")
    ok("select")
    # A rule that does harm, so that the model's masks are far from the fold's own.
    rule = {"value": 850, "below_mm3": 1e6, "keep_largest": False, "declared": True}
    write("runs/balls/selection.json", read("runs/balls/selection.json") | {"postprocessing": [rule], "fast": False})
    for case in split()["val"]:
        ok("predict", "-i", data / f"images/{case}.nii.gz", "-o", "masks")
    expected = autoseg.evaluate("masks", data / "labels")
    dice = expected.mean["dice"]
    assert dice < 0.6 < read(FOLD / "outcome.json")["dice"]
    assert f"| mean | {dice:.3f} |" in card()
    case = split()["val"][0]
    assert f"{case}: Dice {expected.to_json()['cases'][case]['mean']['dice']:.3f}" in autoseg.report().read_text()
    status = autoseg.status()
    assert status.selection.dice == pytest.approx(dice, abs=1e-6)
    assert status.cross_validation.mean["nsd"] == pytest.approx(expected.mean["nsd"])
    assert np.array_equal(load(f"runs/balls/cross-validation/{case}.nii.gz"), load(f"masks/{case}.nii.gz"))


@pytest.mark.parametrize("source", [("-w", "runs/balls"), ("-m", "model")])
def test_a_stored_rule_no_longer_removes_a_second_tumour(workspace, source):
    ok("select")
    ok("export", "-o", "model.zip")
    zipfile.ZipFile("model.zip").extractall("model")
    rules = [{"value": 850, "below_mm3": 3600, "keep_largest": keep} for keep in (True, False)]
    for path in (workspace / "selection.json", "model/autoseg-model.json"):
        write(path, read(path) | {"postprocessing": rules})
    ok("predict", *source, "-i", save(Path("two.nii"), np.concatenate([balls(98)[0], balls(99)[0]])), "-o", "masks")
    (row,) = csv.DictReader(Path("masks/volumes.csv").read_text("utf-8-sig").splitlines())
    assert float(row["label 850 (ml)"]) == pytest.approx(2 * 4 / 3 * np.pi * 3.5**3 * 0.012, rel=0.2)


def test_a_fold_is_trained_on_with_new_cases_and_its_earlier_model_is_kept(data, interrupt):
    before, weights = read("runs/balls/splits.json"), (FOLD / "weights.safetensors").read_bytes()
    for number in range(3):
        add_case(data, f"new{number}", 70 + number)
    command = ("train", "--fold", 0, "--continue", "--steps", 3)
    interrupt.append(1)
    refused(*command)
    assert "--continue" in autoseg.status().next_command
    assert "Resuming" in ok(*command)
    assert read(FOLD / "outcome.json")["dice"] > 0.5  # three steps from nothing give none
    assert all(set(old["val"]) <= set(split(number)["val"]) for number, old in enumerate(before))
    assert len(read(FOLD / "cases.json")["train"]) + len(read(FOLD / "cases.json")["scored"]) == 9
    (kept,) = Path("runs/balls/set-aside").glob("*/3d_fullres-fold_0")
    assert (kept / "weights.safetensors").read_bytes() == weights
    ok("predict", "-m", kept, "-i", data / "images/case0.nii.gz", "-o", "masks")

    splits = read("runs/balls/splits.json")
    write("runs/balls/splits.json", splits[::-1])
    assert "has trained on their patients" in refused(*command)
    assert "no finished fold 1" in refused("train", "--fold", 1, "--continue")


def test_folds_that_were_trained_on_alike_stay_one_ensemble(data):
    ok("train", "--fold", "0,1", "--steps", 1)
    for name in ("provenance.json", "cases.json"):  # as the first release left a fold
        (FOLD / name).unlink()
    ok("train", "--fold", "0,1", "--continue", "--steps", 1)
    assert autoseg.status().model == "3d_fullres, folds 0, 1"
    assert [len(seen["scans"]) for seen in read(FOLD / "provenance.json")["history"]["trainings"]] == [4, 4]


def test_new_cases_of_one_patient_join_one_fold(data):
    Path("groups.csv").write_text("case,patient\n" + "".join(f"case{n},{n}\n" for n in range(6)))
    ok("plan", data, "--time", "20s", "--groups", "groups.csv")
    for number, name in enumerate(("a", "b")):
        add_case(data, name, 70 + number)
    Path("groups.csv").write_text(Path("groups.csv").read_text() + "a,new\nb,new\n")
    ok("train", "--fold", 0, "--continue", "--steps", 1)
    assert any({"a", "b"} <= set(fold["val"]) for fold in read("runs/balls/splits.json"))


def test_a_test_set_is_scored_on_request_without_its_copies_of_training_scans(data):
    assert "no test set" in refused("report", "--test")
    for folder in ("images", "labels"):
        (data / folder).rename(data / f"{folder}Tr")
    for name, seed in (("fresh", 70), ("copy", 0)):
        for folder, array in zip(("imagesTs", "labelsTs"), balls(seed, values=VALUES), strict=True):
            save(data / folder / f"{name}.nii.gz", array)
    assert "The test set" not in autoseg.report().read_text()
    assert "The test set" in autoseg.report(test=True).read_text()
    ok("predict", "-i", data / "imagesTs/fresh.nii.gz", "-o", "masks")
    expected, scores = autoseg.evaluate("masks/fresh.nii.gz", data / "labelsTs"), read("runs/balls/test.json")
    assert (list(scores["cases"]), scores["unscored"]) == (["fresh"], ["copy"])
    assert [path.name for path in Path("runs/balls/test").glob("*.gz")] == ["fresh.nii.gz"]
    assert scores["mean"]["dice"] == pytest.approx(expected.mean["dice"])


def test_the_card_does_not_give_the_last_round_as_all_the_training(workspace):
    assert "trained for 80 steps each." in card()
    ok("train", "--fold", 0, "--continue", "--steps", 2)
    assert "trained for 2 steps each, going on from earlier rounds." in card()
