"""Tubular labels, the preparation of MR, and vessels without labels."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import autoseg
from autoseg.images.correction import bias_field, mask_of, slab_gains
from autoseg.inference.postprocessing import filters_for
from autoseg.storage.workspace import Workspace
from tests.helpers import DATA, balls, dice, load, needs_data, ok, read, refused, save
from tests.vessel_trees import angiogram


@pytest.mark.parametrize("seed", [200, 201, 202])
def test_vessels_are_found_without_labels(seed):
    image, tree, affine = angiogram(seed)
    ok("vessels", "-i", save(Path("a.nii.gz"), image, affine), "-o", "masks")
    assert dice(load("masks/a.nii.gz") > 0, tree) > 0.8
    assert np.ptp(np.asarray(Image.open("masks/histograms/a.png"))) == 255
    ok("vessels", "-i", save(Path("plain.nii"), 200.0 * tree, affine), "-o", "masks")
    assert dice(load("masks/plain.nii") > 0, tree) > 0.95


def test_a_scan_with_no_bright_class_gives_an_empty_mask_and_says_so():
    noise = np.hypot(*np.random.default_rng(0).normal(0, 10, (2, 50, 50, 40)))
    scans = {"head": angiogram(203, vessels=False)[0], "noise": noise, "blank": 0 * noise, "two": 1.0 + (noise > 10)}
    for name, image in scans.items():
        save(Path(f"scans/{name}.nii"), image)
    assert ok("vessels", "-i", "scans", "-o", "masks").count("no bright class") == 4
    assert not any(load(f"masks/{name}.nii").any() for name in scans)
    assert "Choose another -o" in refused("vessels", "-i", "scans", "-o", "scans")


def test_a_brain_mask_and_the_slabs_correction_keep_fat_and_stripes_out_of_the_vessels():
    image, tree, affine = angiogram(204, scalp=True)
    stripes = 1 + 0.5 * (np.arange(image.shape[2]) % 16 < 3)
    save(Path("a.nii"), (image * stripes).astype(np.float32), affine)
    ok("vessels", "-i", "a.nii", "-o", "masks", "--mask", "brain", "--slab-correction")
    assert dice(load("masks/a.nii") > 0, tree) > 0.8


def head(shape=(48, 64, 64)):
    radius = np.sqrt(sum(axis**2 for axis in np.ogrid[tuple(slice(-1, 1, size * 1j) for size in shape)]))
    image = 100 * (radius < 0.75) + 150 * (np.abs(radius - 0.92) < 0.03)
    return np.abs(image + np.random.default_rng(0).normal(0, 3, shape)).astype(np.float32), radius


def test_the_corrections_undo_what_was_done():
    image, radius = head()
    brain, gain = radius < 0.7, np.exp(0.4 * np.linspace(-1, 1, 64, dtype=np.float32))
    assert np.std(np.log(gain / bias_field(image * gain))[brain]) < 0.2 * np.std(np.log(gain + 0 * image)[brain])
    slabs = 1 - 0.3 * (np.arange(48) % 12 < 2)
    assert np.ptp((slabs * slab_gains(image * slabs[:, None, None]))[12:36]) < 0.04
    masks = {kind: mask_of(image, (4, 3, 3), kind) for kind in ("brain", "body")}
    assert masks["brain"][radius < 0.75].all()
    assert not masks["brain"][radius > 0.88].any()
    assert masks["body"][radius < 0.9].all()
    assert not masks["body"][radius > 1.15].any()


def test_the_corrections_are_stored_with_the_model_and_repeated():
    def mr(number):
        image, labels = balls(number)
        return np.pad(image + 400.0, 3, constant_values=1), np.pad(labels, 3)

    for number in range(4):
        for folder, array in zip(("images", "labels"), mr(number), strict=True):
            save(Path(f"data/{folder}/{number}.nii"), array)
    ok("plan", "data", "--time", "30s", "--bias-correction", "--slab-correction", "--mask", "body")
    ok("train", "--fold", "all", "--steps", 60)
    ok("export", "-o", "model.zip")
    image, labels = mr(9)
    save(Path("scans/clean.nii"), image)
    save(Path("scans/striped.nii"), image * (1 + 0.8 * (np.arange(image.shape[2]) % 4 == 0)))
    ok("predict", "-i", "scans", "-o", "masks", "-m", "model.zip")
    assert dice(load("masks/clean.nii") > 0, labels > 0) > 0.85
    assert dice(load("masks/striped.nii") > 0, load("masks/clean.nii") > 0) > 0.95


def test_tubes_keep_their_resolution_and_their_pieces_and_get_the_skeleton_loss():
    for number in range(3):
        image, tree, _ = angiogram(number)
        radius = np.linalg.norm(np.moveaxis(np.indices(tree.shape), 0, -1) - (48, 48, 32), axis=-1)
        others = 2 * (np.abs(radius - 30) < 1.5) + 3 * (radius < 7)  # a sheet and a ball
        save(Path(f"data/images/{number}.nii"), image, np.diag([1, 1, 1, 1]))
        save(Path(f"data/labels/{number}.nii"), np.where(tree, 1, others).astype(np.uint8), np.diag([1, 1, 1, 1]))
    assert "skeleton recall" in ok("plan", "data", "--time", "1m", "-w", "with")
    ok("plan", "data", "--time", "1m", "-w", "without", "--no-skeleton")
    facts = (fingerprint := Workspace(Path("with")).fingerprint()).label_facts
    assert [label.tubular for label in facts] == [True, False, False]
    assert [bool(filters_for(label, fingerprint.labels)) for label in facts] == [False, True, True]
    recalls = []
    for name in ("with", "without"):
        assert read(f"{name}/plan.json")["configurations"]["3d_fullres"]["spacing"] == [1, 1, 1]
        ok("train", "--fold", 0, "-w", name, "--steps", 25)
        recalls.append(read(f"{name}/models/3d_fullres/fold_0/validation.json")["labels"]["1"]["recall"])
    assert recalls[0] > recalls[1]


@needs_data
@pytest.mark.parametrize(("name", "tubular"), [("Retina", [True]), ("Dataset101_AbdomenMR", [False] * 4)])
def test_real_vessels_are_tubular_and_organs_are_not(name, tubular):
    assert [label.tubular for label in autoseg.check(DATA / name).label_facts] == tubular
