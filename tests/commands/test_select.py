import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from autoseg.storage.workspace import Workspace
from autoseg.trainers import trainer
from tests.helpers import balls, dice, load, ok, plain_dataset, read, refused, save, write


def test_select_scores_every_configuration_and_pair_and_predict_follows_it(cascades, tmp_path):
    workspace = shutil.copytree(cascades, tmp_path / "runs" / "balls")
    image = save(Path("new.nii.gz"), balls(99)[0])
    assert "autoseg select" in refused("predict", "-i", image, "-o", "masks")
    assert "Next: autoseg select\n" in ok("status")
    ok("select")
    selection = read(workspace / "selection.json")
    scores, chosen = selection["candidates"], " + ".join(selection["members"])
    assert len(scores) == 3 + 3
    assert scores[chosen] >= max(scores.values()) - 0.001
    for name in ("3d_lowres", "3d_candidate", "3d_cascade_fullres"):
        assert scores[name] == pytest.approx(read(workspace / f"models/{name}/fold_0/outcome.json")["dice"], abs=1e-5)
    assert f"Selected: {chosen}" in (text := ok("status"))
    assert "Next: autoseg predict" in text

    # The figure that it gives for a pair is what that pair's masks really score.
    pair = ["3d_cascade_fullres", "3d_lowres"]
    members = {name: member(workspace, name) for name in pair}
    write(workspace / "selection.json", selection | {"members": members, "postprocessing": []})
    dataset = Path(read(workspace / "plan.json")["dataset"])
    for case in read(workspace / "splits.json")[0]["val"]:
        assert "as selected" in ok("predict", "-i", dataset / f"images/{case}.nii.gz", "-o", "pair", "--exact")
    ok("evaluate", "-p", "pair", "-r", dataset / "labels", "--json", "pair.json")
    assert read("pair.json")["mean"]["dice"] == pytest.approx(scores[" + ".join(pair)], abs=1e-5)


def member(workspace, name):
    run = Workspace(workspace).run(name, "0")
    return {"family": run.model().family, "weights": {"0": run.as_parent().weights}}


def spoil_validation(workspace, change):
    for path in workspace.glob("models/3d_fullres/fold_0/validation/*"):
        mask = load(path).copy()
        change(mask)
        save(path, mask)


def test_postprocessing_is_kept_only_where_it_helps_and_spares_a_second_tumour(workspace):
    ok("select")
    assert read(workspace / "selection.json")["postprocessing"] == []

    def add_island(mask):
        mask[:3, :3, :3] = 850

    spoil_validation(workspace, add_island)
    ok("select")
    assert read(workspace / "selection.json")["postprocessing"] == []  # nothing says that 850 is no tumour
    plan = read(workspace / "plan.json")
    dataset = shutil.copytree(plan["dataset"], Path("declared").resolve())
    write(dataset / "dataset.json", {"labels": {"label 205": 205, "label 850": 850}, "single_organs": ["label 850"]})
    write(workspace / "plan.json", plan | {"dataset": str(dataset)})
    assert "connected components under" in ok("select")
    selection = read(workspace / "selection.json")
    assert [(rule["value"], rule["keep_largest"]) for rule in selection["postprocessing"]] == [(850, True)]
    assert selection["dice"] > selection["candidates"]["3d_fullres"] + 0.02

    # Every labelled case has one tumour, so the largest component alone would score best on all of them.
    (first, first_truth), (second, second_truth) = balls(98), balls(99)
    ok("predict", "-i", save(Path("two.nii.gz"), np.concatenate([first, second])), "-o", "masks")
    for half, truth in zip(np.split(load("masks/two.nii.gz"), 2), (first_truth, second_truth), strict=True):
        assert dice(half == 850, truth == 2) > 0.8


def test_a_choice_is_dropped_when_its_model_is_retrained(workspace):
    ok("select")
    image = save(Path("new.nii.gz"), balls(99)[0])
    ok("train", "--fold", 1, "--steps", 80)
    assert "folds 0, 1, as selected" in ok("predict", "-i", image, "-o", "masks")
    ok("train", "--fold", 0, "--steps", 2)
    text = ok("predict", "-i", image, "-o", "masks")
    assert "is not used" in text
    assert "as selected" not in text


def test_models_are_compared_only_on_cases_that_none_of_them_trained_on(workspace):
    ok("train", "--fold", 1, "--config", "2d", "--steps", 1)
    assert "no fold in common" in refused("select")
    ok("plan", read(workspace / "plan.json")["dataset"], "--time", "20s", "--folds", 2)
    assert "no validated fold" in refused("select")


def test_rstn_is_not_compared_with_models_of_every_label(workspace):
    ok("train", "--fold", 0, "--config", "rstn", "--steps", 1)
    assert "rstn is left out" in ok("select")
    assert list(read(workspace / "selection.json")["members"]) == ["3d_fullres"]


def test_run_plans_trains_and_selects_within_its_time_and_resumes(dataset, monkeypatch):
    """On a clock that each step moves by two seconds, and nothing else does."""
    clock, step = [0.0], trainer.Trainer.step

    def slow(self, *arguments):
        clock[0] += 2
        if clock[0] == 20:
            signal.raise_signal(signal.SIGINT)
        return step(self, *arguments)

    monkeypatch.setattr(trainer.Trainer, "step", slow)
    for name in ("time.monotonic", "autoseg.cli.run.monotonic", "autoseg.api.run.monotonic"):
        monkeypatch.setattr(name, lambda: clock[0])
    assert "The least that would do" in refused("run", dataset, "--time", "2s")
    assert "Stopped and saved" in refused("run", dataset, "--time", "1m")
    assert "stopped at 3" in ok("status")
    assert "Resuming" in ok("run", dataset, "--time", "60s", "--fold", 0)
    assert 54 <= clock[0] <= 60
    selection = Path("runs/data/selection.json").read_bytes()
    assert "already trained" in ok("run", dataset, "--time", "1m")
    assert Path("runs/data/selection.json").read_bytes() == selection
    assert "as selected" in ok("predict", "-i", dataset / "images/case0.nii.gz", "-o", "masks")


def test_run_trains_on_everything_where_there_are_too_few_cases_for_folds(tmp_path, monkeypatch):
    monkeypatch.setattr("autoseg.trainers.fold._deadline", lambda *_: 0)
    assert "Next: autoseg predict" in ok("run", plain_dataset(tmp_path / "two", cases=2), "--time", "1m")
    assert Path("runs/two/models/3d_fullres/fold_all/outcome.json").exists()


def test_status_names_the_first_command_and_needs_no_torch(dataset):
    ok("plan", dataset, "--time", "20s")
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "autoseg", "status"], capture_output=True, text=True, check=True
    )
    assert result.stdout.endswith("Next: autoseg train --fold 0\n")
    assert "| torch\n" not in result.stderr


def test_a_choice_gives_way_to_a_later_plans_model_of_all_cases(workspace):
    ok("select")
    ok("plan", read(workspace / "plan.json")["dataset"], "--time", "20s", "--network", "resenc")
    image = save(Path("new.nii.gz"), balls(99)[0])
    assert "as selected" in ok("predict", "-i", image, "-o", "masks")
    ok("train", "--fold", "all", "--steps", 1)
    for command in ("status", "select"):
        assert "Next: autoseg predict" in ok(command)
        assert "with 3d_fullres, fold all." in ok("predict", "-i", image, "-o", "masks")


def test_one_real_fold_outweighs_several_trials(workspace):
    ok("train", "--fold", "1,2", "--steps", 1)
    assert "differs: fold 1, 2. For one ensemble with fold 0, run `autoseg train --fold 1,2" in ok("select")
    assert read(workspace / "selection.json")["folds"] == ["0"]


def test_run_selects_among_its_own_models(dataset, monkeypatch):
    ok("plan", dataset, "--time", "20s")
    ok("train", "--fold", 1, "--config", "2d", "--steps", 1)
    monkeypatch.setattr("autoseg.trainers.fold._deadline", lambda *_: 0)
    ok("run", dataset, "--time", "1m")
    assert list(read("runs/data/selection.json")["candidates"]) == ["3d_fullres"]


def test_a_second_workspace_is_an_error(trained):
    assert "more than once" in refused("status", "-w", "other", f"--workspace={trained}")
