from pathlib import Path

import numpy as np
import pytest

from tests.helpers import AFFINE, ok, read, refused, save, write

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
