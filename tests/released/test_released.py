"""What a released autoseg stored must open whole, and give what it gave then.

The folder 0bef061/ was written by that commit, from `tests.helpers.balls` and a plan whose networks were narrowed to
keep it small. Never write it again: a release that changes a format adds a folder of its own.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import autoseg
from autoseg.cells.model import Classifier
from autoseg.core.files import read_json
from autoseg.storage.workspace import Workspace
from autoseg.trainers.trainer import Trainer
from tests.helpers import load, ok, read, write

LOSS_TOLERANCE = 2e-3  # processors sum in different orders, and a dozen steps carry that on


@pytest.fixture(autouse=True)
def released(empty_folder):
    shutil.copytree(Path(__file__).with_name("0bef061"), ".", dirs_exist_ok=True)


@pytest.fixture
def losses(monkeypatch):
    """The loss of every step that is taken."""
    taken, step = [], Trainer.step

    def noting(self, *arguments):
        loss = step(self, *arguments)
        taken.append(float(loss))
        return loss

    monkeypatch.setattr(Trainer, "step", noting)
    return taken


def assert_same_mask(path, expected):
    assert load(expected).any()
    assert np.count_nonzero(load(path) != load(expected)) <= 2  # of 8,448 voxels: ties may fall either way


def test_the_workspace_opens_with_its_plan_scores_and_selection():
    assert not Workspace(Path("workspace")).plan().edited
    status = autoseg.status(workspace="workspace")
    folds = {(fold.configuration, fold.fold): fold for fold in status.folds}
    assert (folds["3d_candidate", "0"].state, folds["3d_fullres", "1"].state) == ("finished", "stopped")
    assert folds["3d_candidate", "0"].dice == pytest.approx(0.9869, abs=1e-4)
    assert status.selection.name == "3d_candidate + 3d_cascade_fullres"
    assert "already trained" in ok("train", "-w", "workspace", "--fold", 0, "--config", "3d_candidate", "--steps", 150)
    assert not Path("workspace/set-aside").exists()


@pytest.mark.parametrize("name", ["3d_candidate", "3d_cascade_fullres", "rstn"])
def test_each_cascade_predicts_its_stored_mask(name):
    ok("predict", "-w", "workspace", "--config", name, "-i", "scans", "-o", "new")
    assert_same_mask("new/new.nii.gz", f"expected/{name}.nii.gz")


@pytest.mark.parametrize("source", [("-w", "workspace"), ("-m", "model.zip")])
def test_the_selection_and_its_archive_predict_the_stored_mask(source):
    assert "3d_candidate, fold 0, and 3d_cascade_fullres" in ok("predict", *source, "-i", "scans", "-o", "new")
    assert_same_mask("new/new.nii.gz", "masks/new.nii.gz")


def test_the_workspace_can_be_exported_reported_on_and_fine_tuned_from():
    ok("export", "-w", "workspace", "-o", "again.zip")
    ok("predict", "-m", "again.zip", "-i", "scans", "-o", "new")
    assert_same_mask("new/new.nii.gz", "masks/new.nii.gz")
    assert "3d_candidate" in autoseg.report(workspace="workspace").read_text()
    assert autoseg.plan("dataset", workspace="tuned", init="model.zip", time="20s").init


def test_the_receipts_still_tell_our_masks_from_corrected_ones():
    ok("predict", "-w", "workspace", "-i", "scans", "-o", "masks")
    assert sorted(path.name for path in Path("masks").glob("*.*[zv]")) == ["new.nii.gz", "volumes.csv"]
    assert not Path("masks/replaced").exists()
    shutil.copy("dataset/labels/case0.nii.gz", "masks/new.nii.gz")
    ok("predict", "-w", "workspace", "-i", "scans", "-o", "masks")
    assert Path("masks/new.nii.gz").read_bytes() == Path("dataset/labels/case0.nii.gz").read_bytes()


def test_the_unfinished_checkpoint_resumes_where_it_stopped(losses):
    assert "at step 10" in ok("train", "-w", "workspace", "--fold", 1, "--config", "3d_fullres", "--steps", 20)
    assert losses == pytest.approx(read("expected/resumed-losses.json"), abs=LOSS_TOLERANCE)


@pytest.mark.parametrize("recipe", ["short", "nnunet"])
def test_each_recipe_follows_its_stored_loss_curve(recipe, losses):
    stored, plan = read(f"recipes/{recipe}.json"), read("workspace/plan.json")
    plan["configurations"]["3d_fullres"] = stored["configuration"]
    write("workspace/plan.json", plan)
    ok("train", "-w", "workspace", "--fold", 0, "--config", "3d_fullres", "--steps", 12)
    assert losses == pytest.approx(stored["losses"], abs=LOSS_TOLERANCE)


def test_the_classifiers_description_opens_as_the_same_family():
    model = read_json(Path("classifier.json"), Classifier)
    assert (model.backbone, model.classes, model.size) == ("resnet50", ("normal", "abnormal"), 128)
    assert model.family == "300670547f01cedd2694"


def test_a_scan_in_which_the_coarse_stage_finds_nothing_gets_an_empty_mask(monkeypatch):
    """0bef061 searched the whole body then, with a fine stage that had never seen it."""
    nothing = lambda coarse, image, level: (np.zeros(image.shape[1:], bool), np.ones(image.shape[1:], bool))  # noqa: E731
    monkeypatch.setattr("autoseg.inference.handovers.region.find_in_body", nothing)
    assert "mask is empty" in ok("predict", "-w", "workspace", "--config", "3d_candidate", "-i", "scans", "-o", "new")
    assert not load("new/new.nii.gz").any()
