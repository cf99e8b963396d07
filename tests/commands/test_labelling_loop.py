"""Rounds of `suggest`, `accept` and `train --continue`: no test scan is learnt, and each command names the next."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import autoseg
from tests.commands.test_suggest import DRAFTS, GO_ON, OURS, VALUES, data, edit  # noqa: F401  (a fixture)
from tests.helpers import balls, load, ok, read, refused, save, write

SPACE = Path("runs/balls")


@pytest.fixture
def root(data):  # noqa: F811
    return data


def add_test_set(root, **seeds):
    for name, seed in seeds.items():
        for folder, array in zip(("imagesTs", "labelsTs"), balls(seed, values=VALUES), strict=True):
            save(root / folder / f"{name}.nii.gz", array)


def write_manifest(root, *more):
    """Lists the cases as fold 0 has them, each a patient of its own, and then these rows."""
    fold = read(SPACE / "splits.json")[0]
    rows = [f"images/{name}.nii.gz,labels/{name}.nii.gz,{name},{side}" for side in fold for name in fold[side]]
    val = fold["val"][0]
    (root / "manifest.csv").write_text("\n".join(["image,label,patient,split", *rows, *more]).replace("VAL", val))
    return val


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def seed_of(side):
    return int(read(SPACE / "splits.json")[0][side][0].removeprefix("case"))


def follow(command):
    return ok(*shlex.split(command)[1:])


def test_groups_may_name_the_scans_that_have_no_labels_yet(root):
    add_test_set(root, tested=74)
    Path("groups.csv").write_text("case,patient\ncase0,p\ncase1,p\na,p\ntested,q\n")
    assert "6 cases of 5 patients" in ok("check", root, "--groups", "groups.csv")
    Path("groups.csv").write_text("case,patient\ncase0,p\ncase11,p\na,p\n")
    assert "case11, which is not a case" in refused("check", root, "--groups", "groups.csv")


@pytest.mark.parametrize("layout", ["folders", "manifest"])
def test_a_copy_or_crop_of_a_test_scan_is_neither_drafted_nor_accepted(root, layout):
    ok("suggest")
    edit("a", value=205)
    add_test_set(root, one=70, two=74)  # the first is a copy of a
    if layout == "manifest":
        rows = (f"imagesTs/{name}.nii.gz,labelsTs/{name}.nii.gz,{name},test" for name in ("one", "two"))
        write_manifest(root, "images/a.nii.gz,,a,", *rows)
    before = contents(root)
    assert "a is a copy of the test scan one" in refused("accept", "--unchanged", "a")
    assert contents(root) == before
    save(Path("more/whole.nii"), balls(74)[0].astype(np.float32))
    save(Path("more/crop.nii"), balls(74)[0][:, 2:, 3:])
    assert ok("suggest", "-i", "more").count("a copy of the test scan two") == 2
    assert not list(DRAFTS.glob("[wc]*.nrrd"))


def test_check_and_plan_name_a_training_case_that_is_in_the_test_set(root):
    add_test_set(root, copy=0, visit=74, fresh=75)
    (root / "imagesTs/broken.nii.gz").write_bytes(b"no scan")
    Path("groups.csv").write_text("case,patient\ncase1,p\nvisit,p\n")
    for command in (("check", root), ("plan", root, "-w", "other", "--time", "20s")):
        assert ": copy (case0), visit (case1). " in ok(*command, "--groups", "groups.csv", "--quiet")


def test_masks_of_a_models_training_patients_are_named_and_never_compared(root):
    add_test_set(root, copy=(seed := seed_of("train")), visit=74, fresh=75)
    Path("groups.csv").write_text(f"case,patient\ncase{seed},p\nvisit,p\n")
    write(SPACE / "fingerprint.json", read(SPACE / "fingerprint.json") | {"groups_file": "groups.csv"})
    ok("predict", "-i", root / "imagesTs", "-o", "masks")
    scoring = ("evaluate", "-p", "masks", "-r", root / "labelsTs", "--json", "scores.json")
    assert "trained on the patients of copy, visit" in ok(*scoring)
    assert read("scores.json")["trained_on"] == ["copy", "visit"]
    assert autoseg.compare(root / "labelsTs", "masks", references=root / "labelsTs")[0].mean.cases == 1

    ok("predict", "-m", SPACE / "models/3d_fullres/fold_0", "-i", root / "imagesTs/copy.nii.gz", "-o", "one")
    assert "Predict other scans into one" in refused("compare", root / "labelsTs", "one", "-r", root / "labelsTs")


def test_a_failed_test_leaves_the_earlier_one_as_it_was(root):
    add_test_set(root, first=74, second=75)
    ok("report", "--test")
    before = contents(SPACE / "test"), read(SPACE / "test.json")
    add_test_set(root, first=0, second=1)
    assert "new to the model" in refused("report", "--test")
    add_test_set(root, first=76)
    (root / "imagesTs/second.nii.gz").write_bytes(b"no scan")
    refused("report", "--test")
    assert (contents(SPACE / "test"), read(SPACE / "test.json")) == before


def test_a_dataset_as_references_has_its_test_set(root):
    add_test_set(root, first=74, second=75)
    for masks in ("ours", "theirs"):
        shutil.copytree(root / "labelsTs", masks)
    assert "No model has a mask" not in ok("compare", "ours", "theirs", "-r", root, "--json", "c.json")
    assert read("c.json")["comparisons"][0]["mean"]["cases"] == 2
    assert list(autoseg.evaluate("ours", root).labels) == ["first", "second"]
    assert len(autoseg.evaluate(root / "labels", root).labels) == 6
    add_test_set(root, case0=76)
    assert "both a training and a test case" in refused("evaluate", "-p", root / "labelsTs", "-r", root)


def test_a_new_case_takes_its_patients_side_in_a_manifest(root):
    for name, seed in (("c", 74), ("d", 75)):
        save(root / f"images/{name}.nii.gz", balls(seed)[0])
    rows = "images/a.nii.gz,,VAL,", "images/b.nii.gz,,VAL,train", "images/c.nii.gz,,c,val"
    val = write_manifest(root, *rows, "images/d.nii.gz,,d,")
    write(SPACE / "splits.json", read(SPACE / "splits.json")[:1])
    ok("suggest")
    for name in "abcd":
        edit(name, value=205)
    manifest = root / "manifest.csv"
    manifest.write_text(manifest.read_text() + "\nimages/none.nii.gz,,d,test")
    save(root / "images/none.nii.gz", balls(76)[0])
    text = refused("accept")
    assert "trains on b, the same patient" in text
    assert "d is for testing" in text
    assert f"images/a.nii.gz,labels/a.nii.gz,{val},val\nimages/b.nii.gz,," in manifest.read_text()
    ok(*GO_ON)
    assert {"a", "c"} <= set(read(SPACE / "splits.json")[0]["val"])


def delete_segment(case):
    """Saves a draft again without its second segment, as Slicer does."""
    image = sitk.ReadImage(path := DRAFTS / f"{case}.seg.nrrd")
    image[:, :, :] = sitk.Mask(image, image != 850)
    for key in filter(lambda key: key.startswith("Segment1"), image.GetMetaDataKeys()):
        image.EraseMetaData(key)
    sitk.WriteImage(image, path)


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"annotated_labels": {"a*": [205]}}, "annotated only for label 205"),
        ({"annotated_slices": {"a*": "3"}}, "slice"),
        ({"annotated_labels": "all"}, "no segment for label 850"),
    ],
)
def test_a_draft_that_contradicts_its_annotation_changes_nothing(root, stated, cause):
    ok("suggest")
    edit("a", value=205)
    if "no segment" in cause:
        delete_segment("a")
    write(root / "dataset.json", stated)
    before = contents(root), contents(DRAFTS)
    assert cause in refused("accept")
    assert (contents(root), contents(DRAFTS)) == before


def test_a_prediction_less_one_segment_is_still_untouched(root):
    ok("suggest")
    delete_segment("a")
    assert "No voxel was changed" in refused("accept", "a")
    shutil.copy(DRAFTS / "a.seg.nrrd", root / "labels")
    assert OURS in refused("check", root)
    (root / "labels/a.seg.nrrd").unlink()
    ok("accept", "--unchanged", "a")
    ok("check", root)


def test_an_empty_draft_and_another_cases_labels_need_the_users_word(root):
    ok("suggest")
    save(DRAFTS / "a.nii.gz", np.zeros_like(balls(70)[1]))
    shutil.copy(root / "labels/case0.nii.gz", DRAFTS / "b.nii.gz")
    text = refused("accept")
    assert "a.nii.gz is empty" in text
    assert "the same labels as case0" in text
    for name in "ab":
        (DRAFTS / f"{name}.nii.gz").unlink()
    edit("a", value=205)
    shutil.copy(DRAFTS / "a.seg.nrrd", DRAFTS / "b.seg.nrrd")
    assert refused("accept").count("the same labels as") == 2
    ok("accept", "--unchanged", "a")
    assert "the same labels as a" in refused("accept")
    assert not list(root.glob("labels/b*"))


def test_a_file_that_lay_in_drafts_before_suggest_is_accepted_once(root):
    truth = balls(70, values=VALUES)[1]
    truth[0, 0, 0] = 205
    save(DRAFTS / "a.nii.gz", truth)
    assert "corrected the drafts of a" in ok("suggest")
    ok("accept")
    assert (load(root / "labels/a.nii.gz") == truth).all()
    ok("accept", "--unchanged", "b")
    before = contents(root)
    assert "a is already labelled" in ok("accept", "a")
    assert "--continue" in ok("accept")
    assert contents(root) == before


def test_status_and_report_lead_through_a_round(root):
    ok("suggest")
    edit("b")
    assert "No voxel was changed" in follow(autoseg.status().next_command)
    assert "accept" not in autoseg.status().next_command
    edit("a", value=205)
    assert "2 drafts, and you have edited 1" in ok("status")
    follow(autoseg.status().next_command)
    command = autoseg.status().next_command
    assert command == "autoseg train --fold 0 --steps 80 --continue"
    text = ok("report")
    assert command in text
    assert "autoseg plan" not in text
    follow(command.replace("80", "1"))
    assert autoseg.status().next_command == "autoseg select"


def test_a_continued_fold_is_used_before_those_that_it_has_left_behind(root):
    ok("train", "--fold", "0,1,2", "--steps", 2)
    ok(*GO_ON)
    assert "`autoseg train --fold 1,2 --steps 1 --continue`" in ok("status")
    assert autoseg.status().model == "3d_fullres, fold 0"
    ok("train", "--fold", 1, "--steps", 2, "--seed", 1)
    ok(*GO_ON)
    ok("train", "--fold", 2, "--steps", 3)  # fewer than fold 0's 2 + 1 + 1
    assert autoseg.status().model == "3d_fullres, fold 0"


def test_a_selected_configuration_stays_chosen_when_it_is_continued(root):
    ok("train", "--fold", 0, "--config", "2d", "--steps", 1)
    autoseg.select(among=["2d"])
    ok(*GO_ON, "--config", "2d")
    assert autoseg.status().model == "2d, fold 0"
