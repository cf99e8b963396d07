"""`train --continue` for the models that are several networks."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import autoseg
from tests.commands.test_validity import interrupt  # noqa: F401  (a fixture)
from tests.helpers import balls, load, ok, read, refused, save, write

MODELS = Path("runs/balls/models")


@pytest.fixture
def data(cascades):
    """A copy of `cascades` and of its dataset, which has one more case."""
    shutil.copytree(cascades, "runs/balls")
    root = shutil.copytree(cascades.parent / "balls", Path("data").absolute())
    write("runs/balls/plan.json", read("runs/balls/plan.json") | {"dataset": str(root)})
    for folder, array in zip(("images", "labels"), balls(70, values=(205, 850)), strict=True):
        save(root / folder / "new.nii.gz", array)
    return root


def weights(name):
    return safetensors.torch.load_file(MODELS / name / "fold_0/weights.safetensors")


def largest_change(before, after):
    return max(float((before[key] - after[key]).abs().max()) for key in before)


@pytest.mark.on_the_cpu
def test_both_stages_go_on_resume_and_are_kept(data, interrupt):  # noqa: F811
    options, scan = ("--fold", 0, "--config", "3d_refine"), data / "images/new.nii.gz"
    ok("train", *options, "--steps", 4)
    ok("predict", "--config", "3d_refine", "-i", scan, "-o", "before")
    earlier = {name: weights(name) for name in ("3d_lowres", "3d_refine")}
    write("runs/balls/plan.json", read("runs/balls/plan.json") | {"default": "3d_refine"})
    assert "Next: autoseg train --fold 0 --steps 4 --continue" in ok("status")
    autoseg.select(among=["3d_lowres"])
    interrupt += [5, 10]  # in each stage, after those four steps
    for _ in earlier:
        refused("train", *options, "--continue", "--steps", 4)
    ok("train", *options, "--continue", "--steps", 4)
    for name, before in earlier.items():
        assert 0 < largest_change(before, weights(name)) < 0.1
        assert "new" in {**(cases := read(MODELS / name / "fold_0/cases.json"))["train"], **cases["scored"]}
    assert read(MODELS / "3d_lowres/fold_0/outcome.json")["dice"] > 0.5  # four steps from nothing give none
    assert sorted(path.name for path in Path("runs/balls/set-aside").glob("*/*")) == [f"{n}-fold_0" for n in earlier]
    assert not Path("runs/balls/continuing.json").exists()
    assert autoseg.status().model == "3d_refine, fold 0"  # and not its coarse stage, which went on with it
    assert [read(MODELS / name / "fold_0/provenance.json")["rounds"][0]["steps"] for name in earlier] == [
        read(path)["steps"] for path in sorted(Path("runs/balls/set-aside").glob("*/*/outcome.json"))
    ]
    ok("predict", "-m", "runs/balls/set-aside/1/3d_refine-fold_0", "-i", scan, "-o", "kept")
    assert (load("kept/new.nii.gz") == load("before/new.nii.gz")).all()


@pytest.mark.parametrize("name", ["3d_cascade_fullres", "3d_candidate"])
def test_a_fine_stage_starts_from_all_of_its_own_weights(data, name):
    """With no learning rate to speak of, it must end as it was, the inputs from the coarse stage and the biases too."""
    model = read(path := MODELS / name / "fold_0/model.json")
    model["configuration"]["recipe"]["learning_rate"] = 1e-12
    write(path, model)
    before = weights(name)
    ok("train", "--fold", 0, "--config", name, "--continue", "--steps", 1)
    assert largest_change(before, weights(name)) < 0.1


def test_rstn_goes_on_with_its_label(data):
    options = ("train", "--fold", "all", "--config", "rstn", "--steps", 1)
    ok(*options, "--label", 205)
    assert "Leave out" in refused(*options, "--continue", "--label", 850)
    ok(*options, "--continue", "--seed", 1)
    (kept,) = Path("runs/balls/set-aside").glob("*/rstn-fold_all/weights.safetensors")
    before, after = map(safetensors.torch.load_file, (kept, MODELS / "rstn/fold_all/weights.safetensors"))
    assert all(torch.allclose(before[key], after[key], atol=0.05) for key in before)
    assert read(MODELS / "rstn/fold_all/model.json")["configuration"]["handover"]["label"] == "label 205"
