"""What is edited, copied or listed after planning and training never gives a wrong result in silence."""

import shutil
from pathlib import Path

import pytest

import autoseg
from autoseg.plans.labels import default_name
from tests.helpers import balls, ok, plain_dataset, read, refused, save, write

TRAIN = ("train", "--fold", 0, "--steps", 1)


def write_manifest(path, patients="abcdef"):
    rows = [f"case{n},sc/case{n}.nii.gz,dr/case{n}.nii.gz,{patient}" for n, patient in enumerate(patients)]
    path.write_text("\n".join(["case,CT,label,patient", *rows]))


@pytest.fixture
def manifest():
    root = plain_dataset(Path("listed"))
    (root / "images").rename(root / "sc")
    (root / "labels").rename(root / "dr")
    write_manifest(root / "list.csv")
    return root / "list.csv"


@pytest.mark.parametrize("edited", ["groups", "groups, with a row more", "manifest"])
def test_patients_that_are_joined_after_planning_outdate_the_fold(manifest, edited):
    groups = Path("groups.csv")
    groups.write_text("case,patient\n" + "".join(f"case{n},p{n}\n" for n in range(6)))
    ok("plan", manifest, "-w", "w", "--time", "20s", "--groups", groups)
    ok(*TRAIN, "-w", "w")
    trained, scored = (int(read("w/splits.json")[0][side][0][4:]) for side in ("train", "val"))
    if edited == "manifest":
        write_manifest(manifest, [trained if n == scored else n for n in range(6)])
    elif edited == "groups":
        groups.write_text(groups.read_text().replace(f"p{scored}", f"p{trained}"))
    else:
        groups.write_text(f"{groups.read_text()}case{scored},p{trained}\n")
    for command in (TRAIN, (*TRAIN, "--continue"), ("select",)):
        assert "autoseg plan" in refused(*command, "-w", "w")
    status = autoseg.status(workspace="w")
    assert [(fold.state, fold.dice) for fold in status.folds] == [("outdated", None)]
    assert status.cross_validation is None
    assert status.next_command.startswith("autoseg plan")


def two_channels(order):
    for number in range(4):
        image, labels = balls(number)
        for position, name in enumerate(order):
            save(Path(f"two/imagesTr/c{number}_000{position}.nii.gz"), image + 500 if name == "T1" else 900 - image)
        save(Path(f"two/labelsTr/c{number}.nii.gz"), labels)
    write("two/dataset.json", {"channel_names": dict(enumerate(order)), "labels": {"organ": 1, "tumour": 2}})


def test_a_model_of_channels_in_another_order_predicts_only_when_it_is_named():
    predict = ("predict", "-i", "two/imagesTr/c0_0000.nii.gz", "-o", "masks")
    two_channels(["T1", "T2"])
    ok("plan", "two", "--time", "20s")
    ok(*TRAIN)
    ok("select")
    two_channels(["T2", "T1"])
    assert "T1, T2, and the dataset's are now T2, T1" in refused(*predict)
    ok("plan", "two", "--time", "20s")
    assert "T1, T2, and the dataset's are now T2, T1" in refused(*predict)
    assert "other channels" in refused(*TRAIN, "--continue")
    assert [fold.state for fold in autoseg.status().folds] == ["outdated"]
    assert not Path("masks").exists()
    assert "T1, T2" in ok(*predict, "--folds", 0, "--quiet")
    ok(*TRAIN)
    ok(*predict)


def test_channels_that_modality_has_named_cannot_be_swapped_unnoticed():
    two_channels(["first", "second"])
    ok("plan", "two", "--time", "20s", "--modality", "CT,PET")
    assert "train" in autoseg.status().next_command
    two_channels(["second", "first"])
    assert "channels are now second, first" in refused(*TRAIN)


@pytest.mark.parametrize("scans", ["listed/list.csv", "listed/sc"])
def test_the_labels_of_a_manifest_are_never_replaced(trained, manifest, scans):
    before = {path: path.read_bytes() for path in Path("listed/dr").iterdir()}
    model = trained / "models/3d_fullres/fold_0"
    assert "training data" in refused("predict", "-m", model, "-i", scans, "-o", "listed/dr", "--overwrite")
    assert {path: path.read_bytes() for path in Path("listed/dr").iterdir()} == before
    save(Path("listed/masks/case0.nii.gz"), balls(0)[1])
    ok("predict", "-m", model, "-i", scans, "-o", "listed/masks", "--overwrite", "--shard", "0/6")


@pytest.fixture
def named(workspace):
    """The workspace as if its labels had had names, and the dataset.json of references that swap their values."""
    for path in workspace.rglob("*.json"):
        path.write_text(path.read_text().replace(default_name(205), "liver").replace(default_name(850), "tumour"))
    ok("select")
    plain_dataset(Path("swapped"), values=(850, 205))
    write("swapped/dataset.json", {"labels": {"liver": 850, "tumour": 205}})
    return workspace


def test_validation_masks_are_known_by_their_names_and_as_predictions(named):
    for masks in ("cross-validation", "models/3d_fullres/fold_0/validation"):
        assert autoseg.evaluate(named / masks, "swapped", subset=True).mean["dice"] > 0.7
    shutil.copytree(
        named / "cross-validation", plain_dataset(Path("d"), values=(205, 850)) / "labels", dirs_exist_ok=True
    )
    assert "unedited predictions" in refused("check", "d")


def test_surfaces_have_the_names_in_the_receipts(named):
    ok("predict", "-i", "swapped/images/case0.nii.gz", "-o", "masks")
    save(Path("masks/mine.nii.gz"), balls(0, values=(850, 205))[1])
    ok("plan", "swapped", "-w", "other", "--time", "20s")
    ok("mesh", "-i", "masks", "-o", "meshes", "-w", "other")
    surfaces = {path.stem for path in Path("meshes").glob("*.stl")}
    assert surfaces == {"case0_205_liver", "case0_850_tumour", "mine_205_tumour", "mine_850_liver"}
