"""The out-of-fold masks of the model that `predict` uses, in each format."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import autoseg
from autoseg.io.formats import read_mask
from tests.helpers import balls, ok, read

COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)


def write_case(name, image, labels, suffix):
    for folder in ("images", "labels"):
        Path("data", folder).mkdir(parents=True, exist_ok=True)
    if suffix == ".png":
        Image.fromarray(((image[..., 8] + 200) // 3).astype(np.uint8)).save(f"data/images/{name}.png")
        Image.fromarray(COLOURS[labels[..., 8]]).save(f"data/labels/{name}.png")
    else:
        for folder, array in (("images", image), ("labels", labels)):
            sitk.WriteImage(sitk.GetImageFromArray(array), f"data/{folder}/{name}{suffix}")


@pytest.mark.parametrize("suffix", [".png", ".nrrd"])
def test_the_folds_are_pooled_into_one_folder_and_one_file(suffix):
    for number in range(4):
        write_case(number, *balls(number), suffix)
    ok("plan", "data", "--time", "20s", "--folds", 2)
    ok("train", "--fold", "0,1", "--steps", 10)
    ok("report")
    for path in Path("runs/data/models").glob("*/fold_*/validation/*"):
        pooled = read_mask(Path("runs/data/cross-validation", path.name))
        assert np.array_equal(pooled.data, read_mask(path).data)
        assert pooled.grid.matches(read_mask(path).grid)
    scores, expected = read("runs/data/cross-validation.json"), autoseg.evaluate("runs/data/cross-validation", "data")
    assert sorted(scores["folds"].values()) == ["0", "0", "1", "1"]
    assert scores["mean"]["dice"] == pytest.approx(expected.mean["dice"])
    for name, summary in scores["summary"].items():
        dices = [case[name]["dice"] for case in expected.targets.values() if case[name]["dice"] is not None]
        assert summary["dice"]["deviation"] == pytest.approx(np.std(dices, ddof=1))
    assert all(heading in ok("status") for heading in ("deviation", "95% interval", "HD95", "NSD"))
