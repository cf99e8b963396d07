import io
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import autoseg
from autoseg.io.dicom import writing
from autoseg.io.formats import read_scan
from autoseg.plans.labels import Labels
from tests.dicom_files import write_series
from tests.helpers import AFFINE, balls, load, ok, read, refused, save, write

EVALUATE = ("evaluate", "-p", "masks", "-r", "data/labels", "--json", "scores.json")


def pair(name, reference, prediction):
    for folder, values in (("data/labels", reference), ("masks", prediction)):
        save(Path(folder, f"{name}.nii.gz"), np.array(values, np.int16).reshape(-1, 1, 1).repeat(2, 1))


def overlap(scores):
    return [scores[metric] for metric in ("dice", "iou", "precision", "recall")]


def test_scores_are_means_over_cases_and_then_over_labels():
    pair("a", [1, 1, 1, 1, 0, 0, 7], [0, 1, 1, 1, 1, 1, 0])
    pair("b", [1, 0], [1, 0])
    assert "0.6667" in ok(*EVALUATE)
    scores = read("scores.json")
    assert overlap(scores["cases"]["a"]["labels"]["1"]) == pytest.approx([2 / 3, 0.5, 0.6, 0.75])
    assert scores["cases"]["b"]["labels"]["7"]["dice"] is None  # absent from both
    assert overlap(scores["labels"]["7"]) == [0, 0, None, 0]
    assert scores["mean"]["dice"] == pytest.approx(((2 / 3 + 1) / 2 + 0) / 2)


def test_regions_are_scored_by_name_and_ignored_voxels_are_left_out():
    pair("a", [1, 2, 2, 3, 3, 0], [2, 2, 2, 1, 0, 0])
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    write("data/dataset.json", {"labels": labels, "regions_class_order": [1, 2]})
    ok(*EVALUATE)
    scores = read("scores.json")
    assert {name: region["dice"] for name, region in scores["regions"].items()} == {"whole": 1, "core": 0.8}
    assert list(scores["labels"]) == ["1", "2"]


def test_masks_are_compared_in_the_world():
    pair("a", [1, 1, 0, 0], [1, 1, 0, 0])
    flipped = AFFINE @ np.array([[-1, 0, 0, 3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    save(Path("masks/a.nii.gz"), np.array([0, 0, 1, 1], np.int16).reshape(-1, 1, 1).repeat(2, 1), flipped)
    ok(*EVALUATE)
    assert read("scores.json")["mean"]["dice"] == 1


def test_a_cropped_prediction_cannot_hide_what_it_misses():
    pair("a", [1] * 8, [1] * 5)
    assert "does not cover" in refused(*EVALUATE)


def test_missing_and_broken_masks_are_named_and_the_rest_are_scored():
    for name in "abc":
        pair(name, [1, 0], [1, 0])
    Path("masks/b.nii.gz").unlink()
    Path("masks/c.nii.gz").write_bytes(b"")
    text = refused(*EVALUATE)
    assert "for lack of a prediction: b" in text
    assert "c.nii.gz is empty" in text
    assert list(read("scores.json")["cases"]) == ["a"]


def test_the_json_replaces_only_earlier_scores():
    pair("a", [1, 0], [1, 0])
    ok(*EVALUATE)
    ok(*EVALUATE)
    write("scores.json", {"mine": 1})
    assert "does not hold autoseg's scores" in refused(*EVALUATE)
    assert read("scores.json") == {"mine": 1}


def test_references_without_a_prediction_are_named_and_are_an_error_unless_that_is_meant():
    for name in "abc":
        pair(name, [1, 0], [1, 0])
    for name in "bc":
        Path(f"masks/{name}.nii.gz").unlink()
    assert "leave out 2 references" in refused(*EVALUATE)
    assert read("scores.json")["unscored"]["no_prediction"] == ["b", "c"]
    ok(*EVALUATE, "--subset")


@pytest.mark.parametrize("contours", [False, True])
def test_dicom_scores_as_nifti_does_beyond_a_cropped_mask(contours):
    truth, predicted, labels = np.zeros((20, 8, 12), np.uint8), np.zeros((20, 8, 12), np.uint8), {"liver": (1,)}
    truth[2:6, 2:6, 2:5] = predicted[2:6, 2:6, 2:5] = predicted[12:16, 2:6, 8:11] = 1
    scan = read_scan([write_series("ct", truth)[0].parent])
    Path("a.dcm").write_bytes(writing.encode(predicted.T, scan, Labels(targets=labels), contours=contours))
    write("names.json", {"labels": {"liver": 1}})
    cropped = save(Path("cropped.nii"), truth[:8, :, :6])
    for prediction in ("a.dcm", save(Path("a.nii"), predicted)):
        assert autoseg.evaluate(prediction, cropped, dataset_json="names.json").mean["dice"] == pytest.approx(2 / 3)
    assert "does not cover" in refused("evaluate", "-p", cropped, "-r", "a.dcm", "--dataset-json", "names.json")


@pytest.mark.parametrize("receipts", ["new", "released"])
def test_labels_are_matched_by_the_names_in_the_receipts(receipts):
    released = Path(__file__).parents[1] / "released/0bef061"
    if receipts == "new":
        ok("predict", "-i", released / "scans", "-o", "masks", "-m", released / "model.zip")
    else:
        shutil.copytree(released / "masks", "masks")
    mask, values = nibabel.load("masks/new.nii.gz"), read(released / "workspace/plan.json")["labels"]["targets"]
    swapped = np.select(
        [load("masks/new.nii.gz") == values[name] for name in ("liver", "tumour")], [7, values["liver"][0]]
    )
    save(Path("data/labels/new.nii.gz"), swapped.astype(np.int16), mask.affine)
    write("data/dataset.json", {"labels": {"Liver": 7, "Tumour": values["liver"][0]}})
    for options in ((), ("-w", released / "workspace")):
        assert "Going by the labels' names" in ok(*EVALUATE, *options)
        assert [label["dice"] for label in read("scores.json")["labels"].values()] == [1, 1]


def test_the_scores_are_saved_although_nobody_reads_what_is_printed(monkeypatch):
    pair("a", [1, 0], [1, 0])
    monkeypatch.setattr(sys, "stdout", closed := io.StringIO())
    closed.close()
    with pytest.raises(ValueError, match="closed file"):
        autoseg.evaluate("masks", "data/labels", json="scores.json")
    assert read("scores.json")["mean"]["dice"] == 1


def test_images_in_memory_score_as_their_files_do():
    truth, predicted = balls(0)[1], balls(1)[1]
    paths = save(Path("prediction.nii"), predicted), save(Path("reference.nii"), truth)
    expected = autoseg.evaluate(*paths).mean
    assert autoseg.evaluate(nibabel.load(paths[0]), sitk.ReadImage(paths[1])).mean == pytest.approx(expected)
    assert autoseg.evaluate({"a": nibabel.load(paths[0])}, {"a": paths[1]}).mean == pytest.approx(expected)
    assert autoseg.evaluate(
        [predicted.T[:, ::-1, ::-1]], [truth.T[:, ::-1, ::-1]], spacing=(3, 2, 2)
    ).mean == pytest.approx(expected)
    with pytest.raises(autoseg.AutosegError, match="Give spacing="):
        autoseg.evaluate(predicted, truth)


def test_our_own_masks_are_references_only_with_a_warning_and_other_organs_not_at_all():
    shutil.copytree(Path(__file__).parents[1] / "released/0bef061/masks", "masks")
    shutil.copytree("masks", "data/labels")
    assert "own unedited predictions" in ok(*EVALUATE)
    write("data/dataset.json", {"labels": {"spleen": 1, "kidney": 2}})
    assert "share no name" in refused(*EVALUATE)
    scan = read_scan([write_series("export", balls(0)[0])[0].parent])
    Path("export/a.dcm").write_bytes(writing.encode(balls(0)[1].T, scan, Labels.from_values((1, 2)), contours=False))
    assert "own unedited predictions" in refused("evaluate", "-p", "masks", "-r", "export")
