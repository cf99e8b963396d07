import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import AFFINE, balls, load, ok, plain_dataset, read, refused, save, write


def test_plan_prints_its_decisions_and_leaves_the_dataset_alone(dataset):
    before = {path: path.stat().st_mtime_ns for path in dataset.rglob("*")}
    text = ok("plan", dataset)
    assert all(word in text for word in ("spacing", "patch", "Hounsfield", "30 minutes", "memory", "cache"))
    assert read("runs/data/plan.json")["configurations"]["3d_fullres"]["spacing"] == [3, 2, 2]
    assert sorted(case for split in read("runs/data/splits.json") for case in split["val"]) == [
        f"case{n}" for n in range(6)
    ]
    assert before == {path: path.stat().st_mtime_ns for path in dataset.rglob("*")}


def test_the_three_layouts_give_one_fingerprint(tmp_path):
    for number in range(4):
        image, labels = balls(number)
        save(tmp_path / "msd/imagesTr" / f"c{number}.nii.gz", np.stack([image, image + 7], -1))
        for root, images, masks in (("nn", "imagesTr", "labelsTr"), ("plain", "images", "labels")):
            save(tmp_path / root / masks / f"c{number}.nii.gz", labels)
            for channel in (0, 1):
                save(tmp_path / root / images / f"c{number}_000{channel}.nii.gz", image + 7 * channel)
    shutil.copytree("nn/labelsTr", "msd/labelsTr")
    for junk in ("._c0.nii.gz", ".DS_Store", "Thumbs.db", "README.txt"):
        Path("plain/images", junk).write_text("junk")
    training = [{"image": f"./imagesTr/c{n}.nii.gz", "label": f"./labelsTr/c{n}.nii.gz"} for n in range(4)]
    decathlon = {
        "modality": {"0": "CT", "1": "CT"},
        "labels": {"0": "background", "1": "a", "2": "b"},
        "training": training,
    }
    Path("msd/dataset.json").write_bytes(json.dumps(decathlon, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    write(
        "nn/dataset.json",
        {"channel_names": {"1": "CT", "0": "CT"}, "labels": {"background": 0, "b": 2, "a": 1}, "numTraining": 99},
    )
    found = []
    for root in ("msd", "nn", "plain"):
        ok("plan", root)
        facts = read(f"runs/{root}/fingerprint.json")
        for case in facts["cases"]:
            del case["record"]["files"]
        found.append((facts["cases"], facts["label_facts"], [(c["name"], c["mean"]) for c in facts["channels"]]))
    assert found[0] == found[1] == found[2]
    assert found[0][2][1][1] == pytest.approx(found[0][2][0][1] + 7)

    Path("nn/imagesTr/c2_0001.nii.gz").unlink()
    assert "c2 lacks channel 0001" in refused("plan", "nn")
    assert "several workspaces" in refused("train", "--fold", 0)


def test_the_fingerprint_measures_a_ball(tmp_path):
    radius, spacing = 20, np.array([1.0, 1, 2])
    points = np.moveaxis(np.indices((100, 50, 25)), 0, -1) * spacing
    ball = (np.linalg.norm(points - (25, 25, 25), axis=-1) < radius).astype(np.uint8)
    save(tmp_path / "data/images/a.nii", ball + 1, np.diag([*spacing, 1]))
    save(tmp_path / "data/labels/a.nii", ball, np.diag([*spacing, 1]))
    ok("plan", "data")
    (facts,) = read("runs/data/fingerprint.json")["label_facts"]
    assert facts["volume_mm3"] == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.02)
    assert facts["thickness_mm"] == pytest.approx(4 / 3 * radius, rel=0.03)  # a ball's mean chord
    assert facts["side"] == "left"


def test_unnamed_twins_are_seen_to_have_sides_in_scans_that_are_off_centre(tmp_path):
    for number, shift in enumerate((0, 30, 2, 28)):
        labels = np.zeros((60, 12, 12), np.uint8)
        labels[shift + 2 : shift + 8, 3:9, 3:9], labels[shift + 14 : shift + 20, 3:9, 3:9] = 1, 2
        save(tmp_path / f"data/images/{number}.nii", (labels > 0) + np.float32(1))
        save(tmp_path / f"data/labels/{number}.nii", labels)
    ok("plan", "data", "--preset", "nnunet")
    assert read("runs/data/plan.json")["configurations"]["3d_fullres"]["window"]["mirror_axes"] == []


def test_every_faulty_case_is_named_at_once(dataset):
    (dataset / "images/case1.nii.gz").write_bytes(b"")
    (dataset / "labels/case4.nii.gz").write_bytes(b"nonsense")
    text = refused("plan", dataset)
    assert "case1.nii.gz is empty" in text
    assert "case4.nii.gz is empty" in text
    assert not Path("runs").exists()


def test_an_undeclared_label_names_its_case_and_value(dataset):
    write(dataset / "dataset.json", {"labels": {"background": 0, "a": 1, "b": 2}})
    save(dataset / "labels/case3.nii.gz", balls(3, values=(1, 7))[1])
    assert "case3.nii.gz holds the label value 7" in refused("plan", dataset)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"labels": ', "not valid JSON"),
        ("[]", "cannot be used"),
        ('{"labels": {"background": 0, "a": [1, 2]}}', "regions_class_order"),
        ('{"labels": {"background": 1, "a": 2}}', "must be 0"),
        ('{"labels": {"a": "liver"}}', "has no value"),
    ],
)
def test_a_faulty_description_gives_its_cause(dataset, content, cause):
    (dataset / "dataset.json").write_text(content)
    assert cause in refused("plan", dataset)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["data/images"], "is not a dataset"),
        ([], "Give a dataset"),
        (["data", "--preset", "nunet"], "Did you mean 'nnunet'"),
        (["data", "--time", "soon"], "is not a time"),
        (["data", "--time", "1s"], "The least that would do"),
        (["data", "--folds", "1"], "2 or more"),
        (["data", "--groups", "none.csv"], "none.csv cannot be read"),
        (["data", "-w", "data/runs"], "never writes"),
    ],
)
def test_wrong_arguments_give_their_cause(dataset, arguments, cause):
    assert cause in refused("plan", *arguments)


def test_copies_of_a_scan_and_scans_of_a_patient_stay_in_one_fold(dataset):
    save(
        dataset / "images/case5.nii.gz",
        load(dataset / "images/case0.nii.gz")[::-1].astype(np.float32),
        AFFINE * [-1, 1, 1, 1],
    )
    save(dataset / "labels/case5.nii.gz", balls(0)[1][::-1], AFFINE * [-1, 1, 1, 1])
    Path("groups.csv").write_text("case,patient\ncase1,p\ncase2,p\n")
    for options in (["--groups", "groups.csv"], []):  # planning again remembers them
        ok("plan", dataset, *options)
        folds = sorted(split["val"] for split in read("runs/data/splits.json"))
        assert folds == [["case0", "case5"], ["case1", "case2"], ["case3"], ["case4"]]


def test_the_datasets_own_folds_are_used_unless_they_leak(dataset):
    splits = [{"train": ["case0", "case1", "case2"], "val": ["case3"]}]
    write(dataset / "splits_final.json", splits)
    ok("plan", dataset)
    assert read("runs/data/splits.json") == splits
    Path("groups.csv").write_text("case0,p\ncase3,p\n")
    assert "validates on case3 and trains on case0" in refused("plan", dataset, "--groups", "groups.csv")


def test_labels_on_zeros_turn_cropping_off_and_a_lone_label_is_reported(dataset):
    image, labels = balls(0, values=(1, 3))
    image[:12] = 0
    save(dataset / "images/case0.nii.gz", image)
    save(dataset / "labels/case0.nii.gz", labels)
    assert "cannot be validated" in ok("plan", dataset)
    assert read("runs/data/plan.json")["preparation"]["crop_to_nonzero"] is False


def test_planning_again_keeps_an_edited_plan(dataset):
    ok("plan", dataset)
    edited = read("runs/data/plan.json") | {"default": "2d"}
    write("runs/data/plan.json", edited)
    ok("plan", dataset)
    assert read("runs/data/set-aside/1/plan.json") == edited


def test_another_dataset_of_the_same_name_does_not_take_over_the_workspace(dataset, tmp_path):
    ok("plan", dataset)
    assert "is the workspace of" in refused("plan", plain_dataset(tmp_path / "other" / "data", cases=3))


def test_masks_whose_palettes_disagree_are_refused(tmp_path):
    for folder in ("images", "labels"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for name, colour in (("a", (255, 0, 0)), ("b", (0, 255, 0))):
        picture = Image.fromarray(np.eye(16, dtype=np.uint8))
        picture.save(f"data/images/{name}.png")
        picture.putpalette([0, 0, 0, *colour])
        picture.save(f"data/labels/{name}.png")
    assert "label 1 different colours" in refused("plan", "data")
