"""`suggest` and `accept`, and that autoseg's own masks never pass for labels."""

import csv
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import autoseg
from autoseg.inference.ranking import rank
from autoseg.io.formats import encode_mask, read_scan
from tests.dicom_files import write_rtstruct, write_series
from tests.helpers import balls, load, ok, read, refused, save, write

VALUES, DRAFTS = (205, 850), Path("runs/balls/drafts")
OURS = "autoseg's own unedited predictions"
GO_ON = ("train", "--fold", 0, "--continue", "--steps", 1)


def use(root):
    write("runs/balls/plan.json", read("runs/balls/plan.json") | {"dataset": str(Path(root).resolve())})
    return Path(root)


@pytest.fixture
def data(workspace, trained):
    """The workspace's own copy of its dataset, with the unlabelled scans a and b."""
    root = use(shutil.copytree(trained.parent / "balls", "data"))
    for name, seed in (("a", 70), ("b", 71)):
        save(root / f"images/{name}.nii.gz", balls(seed)[0])
    return root


def edit(case, *, value=None, name=None, fields=True):
    """Saves a draft again as an editor would, with one corner painted if there is a `value`. Returns its voxels."""
    image = sitk.ReadImage(DRAFTS / f"{case}.seg.nrrd")
    if value:
        image[0, 0, 0] = value
    for key in () if fields else image.GetMetaDataKeys():
        image.EraseMetaData(key)
    sitk.WriteImage(image, DRAFTS / (name or f"{case}.seg.nrrd"))
    return sitk.GetArrayFromImage(image).T


def test_the_ranking_weighs_uncertainty_against_likeness_and_patients():
    looks = np.eye(4)[[0, 0, 1, 2]].tolist()

    def order(uncertainties, patients, **labelled):
        return [index for index, _ in rank(uncertainties, looks, patients, **labelled)]

    assert order([0.8, 0.9, 0.3, 0.4], "abcd") == [1, 3, 2, 0]
    assert order([0.8, 0.1, 0.9, 0.7], "abcc") == [2, 0, 1, 3]
    assert order([0.9, 0.8, 0.3, 0.4], "abcd", labelled_thumbnails=looks[:1], labelled_patients="d") == [2, 0, 1, 3]


def test_the_scan_that_the_model_fails_on_comes_first_and_its_twin_last(data):
    faint = balls(72)[0] // 8 - 90
    save(data / "images/faint.nii.gz", faint)
    save(data / "images/twin.nii.gz", faint + np.int16(1))
    shutil.copy(data / "images/case0.nii.gz", data / "images/copy.nii.gz")
    assert "copy of the labelled case0" in ok("suggest")
    cases = [row["case"] for row in csv.DictReader((DRAFTS / "ranking.csv").read_text("utf-8-sig").splitlines())]
    assert ({cases[0], cases[3]}, {*cases[1:3]}) == ({"faint", "twin"}, {"a", "b"})

    draft, scan = sitk.ReadImage(DRAFTS / "a.seg.nrrd"), sitk.ReadImage(data / "images/a.nii.gz")
    ok("predict", "-i", data / "images/a.nii.gz", "-o", "masks")
    assert (load("masks/a.nii.gz") == sitk.GetArrayFromImage(draft).T).all()
    for get in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert get(draft) == pytest.approx(get(scan))
    assert [draft.GetMetaData(f"Segment1_{key}") for key in ("Name", "LabelValue")] == ["label 850", "850"]
    colour = " ".join(str(round(255 * float(part))) for part in draft.GetMetaData("Segment1_Color").split())
    assert f'850 {colour} 1 1 1 "label 850"' in (DRAFTS / "itksnap-labels.txt").read_text()


def test_a_corrected_draft_outlives_suggest_and_becomes_a_label_and_an_untouched_one_does_not(data):
    autoseg.suggest()
    corrected = edit("a", value=850)
    edit("b", fields=False)
    edit("b", name="b.nii.gz")
    assert [row.case for row in autoseg.suggest(fast=True)] == ["b"]
    edit("b", name="b.nii.gz")
    assert "No voxel was changed" in refused("accept", "b")
    assert autoseg.accept() == {"a": data.resolve() / "labels/a.nii.gz"}
    assert (load(data / "labels/a.nii.gz") == corrected).all()
    assert not list(data.glob("labels/b*"))
    assert (DRAFTS / "accepted/1/a.seg.nrrd").exists()
    ok("accept", "--unchanged", "b")
    ok(*GO_ON)
    assert {"a", "b"} <= {case["name"] for case in read("runs/balls/fingerprint.json")["cases"]}
    assert "left to label" in refused("suggest")


def test_a_draft_may_be_moved_into_the_dataset_only_once_it_is_corrected(data):
    autoseg.suggest()
    edit("a", name="a.nii.gz", fields=False)
    for name in ("a.nii.gz", "a.seg.nrrd"):
        shutil.copy(DRAFTS / name, data / "labels")
        for command in (GO_ON, ("check", data), ("plan", data, "-w", "other", "--time", "20s")):
            assert OURS in refused(*command)
        (data / "labels" / name).unlink()
    edit("a", value=205)
    (DRAFTS / "a.seg.nrrd").rename(data / "labels/a.seg.nrrd")
    ok(*GO_ON)


def test_a_draft_that_cannot_be_taken_whole_is_refused_and_kept(data):
    autoseg.suggest()
    image = sitk.ReadImage(DRAFTS / "a.seg.nrrd")
    image[0, 0, 0] = 7
    for key, text in (("Name", "cyst"), ("Layer", "0"), ("LabelValue", "7")):
        image.SetMetaData(f"Segment2_{key}", text)
    sitk.WriteImage(image, DRAFTS / "a.seg.nrrd")
    edit("b", value=205)
    save(data / "images/b.nii.gz", balls(73)[0])
    before = {path: path.read_bytes() for path in DRAFTS.glob("*.nrrd")}
    assert "is not of" in refused("suggest", "--fast")
    text = refused("accept")
    assert "cyst, which is no label" in text
    assert "no longer the scan" in text
    assert before == {path: path.read_bytes() for path in before}
    assert len(list(data.glob("labels/*"))) == 6


def test_other_scans_join_a_listed_dataset_but_test_scans_are_never_offered(data):
    for folder in ("images", "labels"):
        (data / folder).rename(data / f"{folder}Tr")
    pairs = [{"image": f"./imagesTr/case{n}.nii.gz", "label": f"./labelsTr/case{n}.nii.gz"} for n in range(6)]
    write(data / "dataset.json", {"name": "mine", "numTraining": 6, "training": pairs})
    for folder, array in zip(("imagesTs", "labelsTs"), balls(74, values=VALUES), strict=True):
        save(data / folder / "tested.nii.gz", array)
    assert {row.case for row in autoseg.suggest()} == {"a", "b"}
    assert "are for testing: tested" in refused("suggest", "-i", data / "imagesTs")
    ok("suggest", "-i", save(Path("elsewhere/c.nii"), balls(75)[0]).parent)
    edit("c", value=205)
    ok("accept")
    pairs.append({"image": "./imagesTr/c.nii", "label": "./labelsTr/c.nii"})
    assert read(data / "dataset.json") == {"name": "mine", "numTraining": 7, "training": pairs}
    assert len(autoseg.check(data).cases) == 7


def test_a_manifest_gets_the_label_in_its_row_and_keeps_its_test_patients_out(data):
    for name, seed in (("tested", 74), ("same", 75)):
        save(data / f"images/{name}.nii.gz", balls(seed)[0])
    rows = [
        "\ufeffimage;label;patient;split",
        *(f"images/case{n}.nii.gz;labels/case{n}.nii.gz;{n};train" for n in (0, 1)),
    ]
    rows += ["images/a.nii.gz;;7;", "images/tested.nii.gz;;8;test", "images/same.nii.gz;;8;", ""]
    (data / "manifest.csv").write_bytes("\r\n".join(rows).encode())
    assert [row.case for row in autoseg.suggest()] == ["a"]
    edit("a", value=205)
    ok("accept")
    rows[3] = "images/a.nii.gz;labels/a.nii.gz;7;train"
    assert (data / "manifest.csv").read_bytes() == "\r\n".join(rows).encode()


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{}/imaging.nii.gz", "{}/segmentation.nii.gz"),
        ("{0}/anat/{0}_CT.nii.gz", "derivatives/manual/{0}/anat/{0}_dseg.nii.gz"),
        ("{}/ct.nii.gz", "{}/segmentations/liver.nii.gz"),
    ],
)
def test_a_label_goes_where_the_layout_has_the_others(workspace, image, label):
    root, per_organ = use("data"), "liver" in label
    names = dict(zip(("liver", "tumour"), VALUES, strict=True))
    for number in range(3):
        scan, truth = balls(70 + number, values=VALUES)
        save(root / image.format(f"sub-{number}"), scan)
        for name, value in names.items() if number else ():
            path = root / label.format(f"sub-{number}").replace("liver", name)
            save(path, (truth == value).astype(np.uint8) if per_organ else truth)
    write(root / "dataset.json", {"labels": names})
    autoseg.suggest()
    corrected = edit("sub-0", value=205)
    ok("accept")
    assert (load(root / label.format("sub-0")) == (corrected == 205 if per_organ else corrected)).all()


def test_regions_and_channels_survive_and_a_deleted_segment_is_not_annotated():
    for number, folder in enumerate(("data/imagesTr", "data/imagesTr", "new")):
        image, truth = balls(number)
        for channel in (0, 1):
            save(Path(folder, f"c{number}_000{channel}.nii.gz"), image + channel)
        save(Path("truth" if folder == "new" else "data/labelsTr", f"c{number}.nii.gz"), truth)
    labels = {"background": 0, "organ": [1, 2], "core": 2, "ignore": 3}
    write("data/dataset.json", {"labels": labels, "regions_class_order": [1, 2]})
    ok("plan", "data", "-w", "runs/balls", "--time", "20s")
    ok("train", "--fold", "all", "--steps", 1)
    ok("suggest", "-i", "new")
    draft = sitk.ReadImage(DRAFTS / "c2.seg.nrrd")
    assert [draft.GetMetaData(f"Segment{n}_Name") for n in range(3)] == ["organ", "core", "ignore"]
    draft[:, :, :] = sitk.GetImageFromArray((truth.T > 0).astype(np.uint8))
    for key in filter(lambda key: key.startswith(("Segment1", "Segment2")), draft.GetMetaDataKeys()):
        draft.EraseMetaData(key)
    sitk.WriteImage(draft, DRAFTS / "c2.seg.nrrd")
    assert "no segment for core" in ok("accept")
    assert (load("data/imagesTr/c2_0001.nii.gz") == image + 1).all()
    assert "core: not annotated in 1 of 3 cases" in ok("check", "data")


def test_a_draft_of_a_dicom_series_becomes_a_seg_of_the_export(workspace):
    image, truth = balls(70, values=VALUES)
    write_rtstruct(Path("export/0.dcm"), write_series("export/0", image), {f"label {v}": truth == v for v in VALUES})
    write_series("export/1", balls(71)[0])
    use("export")
    (row,) = autoseg.suggest()
    edit(row.case, value=205)
    ok("accept")
    assert len(autoseg.check("export").cases) == 2


def test_a_pictures_draft_lies_on_it_and_comes_back_as_a_picture():
    for number in range(4):
        image, truth = balls(number, shape=(24, 20))
        for folder, array in (("images", (image + 150) // 2), ("labels", 255 * (truth > 0)))[: 2 if number else 1]:
            Path("data", folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(f"data/{folder}/{number}.png")
    ok("plan", "data", "-w", "runs/balls", "--time", "20s")
    ok("train", "--fold", "all", "--steps", 10)
    autoseg.suggest()
    ok("predict", "-i", "data/images/0.png", "-o", "masks")
    draft = sitk.ReadImage(DRAFTS / "0.seg.nrrd")
    assert draft.GetDirection() == tuple(np.eye(3).ravel())
    assert (sitk.GetArrayFromImage(draft)[0] == np.asarray(Image.open("masks/0.png"))).all()
    shutil.copy("masks/0.png", "data/labels")
    assert OURS in refused("check", "data")
    Path("data/labels/0.png").unlink()
    corrected = edit("0", value=255)
    ok("accept")
    assert (np.asarray(Image.open("data/labels/0.png")) == corrected[..., 0].T).all()


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".tif"])
def test_a_copy_of_a_mask_is_known_without_its_receipt_or_workspace(data, workspace, suffix):
    sitk.WriteImage(sitk.ReadImage(data / "images/a.nii.gz"), data / f"images/c{suffix}")
    ok("predict", "-m", workspace / "models/3d_fullres/fold_0", "-i", data / f"images/c{suffix}", "-o", "masks")
    shutil.copy(f"masks/c{suffix}", data / "labels")
    assert OURS in refused("check", data)


def test_a_mask_is_known_as_one_organs_file_too(data):
    scan = read_scan([data / "images/a.nii.gz"])
    save(Path("organs/a/segmentations/spleen.nii.gz"), (balls(70)[1] == 2).astype(np.uint8))
    Path("organs/a/segmentations/liver.nii.gz").write_bytes(encode_mask(np.uint8(scan.data[0] > 0), scan, ".nii.gz"))
    shutil.copy(scan.path, "organs/a/ct.nii.gz")
    assert OURS in refused("check", "organs")


def test_masks_that_were_saved_again_are_known_but_true_and_empty_labels_pass(data, workspace):
    def save_again(source, target):
        nibabel.save(nibabel.Nifti1Image(load(source).astype(np.int16), nibabel.load(source).affine), target)

    save(data / "images/blank.nii.gz", np.full((24, 22, 16), -100, np.int16))
    ok("predict", "-i", data / "images", "-o", "masks")
    save_again("masks/a.nii.gz", data / "labels/a.nii.gz")
    assert OURS in refused(*GO_ON)
    write(data / "dataset.json", {"predictions_as_labels": True})
    ok("plan", data, "-w", workspace, "--time", "20s")
    # From here the dataset has had those voxels, as it has a true label that the model gets exactly right.
    (data / "dataset.json").unlink()
    save_again(data / "labels/a.nii.gz", data / "labels/a.nii")
    (data / "labels/a.nii.gz").unlink()
    save_again("masks/blank.nii.gz", data / "labels/blank.nii.gz")
    ok("check", data)


def test_a_validation_mask_is_no_label(data):
    masks = Path("runs/balls/models/3d_fullres/fold_0/validation").glob("*.gz")
    mask = next(mask for mask in masks if (load(mask) != load(data / "labels" / mask.name)).any())
    label = Path(shutil.copy(mask, data / "labels"))
    assert OURS in refused(*GO_ON)
    save(label, load(mask))
    assert OURS in refused(*GO_ON)
