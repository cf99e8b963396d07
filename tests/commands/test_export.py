"""Exported models, the predictor in Python, and what `predict` writes beside a mask."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
import pytest
import SimpleITK as sitk
from PIL import Image

import autoseg
from tests.helpers import AFFINE, ORIENTATIONS, balls, load, ok, refused, save
from tests.inputs.test_limits import huge_archive

IMAGE, TRUTH = balls(100, values=(205, 850))
PREDICT = ("predict", "-i", "scans", "-o")


@pytest.fixture
def expected(workspace):
    save(Path("scans/a.nii"), IMAGE)
    ok(*PREDICT, "masks")
    return load("masks/a.nii")


@pytest.mark.parametrize("config", ["3d_cascade_fullres", "3d_candidate", None])
def test_an_archive_gives_the_workspaces_masks_and_holds_no_name_or_path(cascades, config):
    shutil.copytree(cascades, "runs/w")
    options = ["--config", config] if config else []
    if not config:
        ok("select")
    save(Path("scans/a.nii"), IMAGE)
    ok(*PREDICT, "masks", *options)
    ok("export", "-o", "model.zip", *options)
    ok("export", "-o", "model.zip", *options)
    assert "is not this model" in refused("export", "-o", "scans/a.nii", *options)
    shutil.rmtree("runs")
    ok(*PREDICT, "others", "-m", "model.zip")
    assert np.array_equal(load("others/a.nii"), load("masks/a.nii"))
    content, card = Path("model.zip").read_bytes(), zipfile.ZipFile("model.zip").read("README.md").decode()
    assert not any(word.encode() in content for word in ("case0", "case1", "balls", cascades.parent.name))
    assert all(words in card for words in ("CT", "| label 850 | 850 |", "3x2x2 mm", "| Dice |"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "leaves its folder") for name in ("../evil", "/tmp/evil", "models/../../evil", "..\\evil", "C:/evil")),
        ("autoseg-model.json", "Upgrade autoseg"),
    ],
)
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_an_archive_that_cannot_be_trusted_is_refused(expected, name, cause):
    ok("export", "-o", "model.zip")
    with zipfile.ZipFile("model.zip", "a") as archive:
        archive.writestr(name, '{"format_version": 2}')
    assert cause in refused(*PREDICT, "others", "-m", "model.zip")
    assert not list(Path().resolve().parent.rglob("evil"))


def test_an_archive_that_is_cut_short_or_huge_is_refused(expected):
    ok("export", "-o", "model.zip")
    Path("cut.zip").write_bytes(Path("model.zip").read_bytes()[:5000])
    assert "cut short" in refused(*PREDICT, "others", "-m", "cut.zip")
    assert "unpacks to 20.0 GB" in refused(*PREDICT, "others", "-m", huge_archive("huge.zip"))


def test_onnx_runtime_gives_the_same_mask_by_the_recipe_alone(workspace):
    ok("export", "-o", "model.zip", "--onnx")
    archive = zipfile.ZipFile("model.zip")
    assert b"site-packages" not in Path("model.zip").read_bytes()
    recipe = json.loads(archive.read("onnx/3d_fullres/recipe.json"))
    assert (recipe["spacing"], recipe["preparation"]["axis_order"]) == ([3, 2, 2], [0, 1, 2])
    image = balls(7, tuple(recipe["patch_size"][::-1]))[0]
    ok("predict", "-i", save(Path("a.nii"), image), "-o", "mask.nii", "--no-tta")
    window = recipe["preparation"]["channels"][0]["ct"]
    tile = (np.clip(image.T, window["low"], window["high"]) - window["mean"]) / window["std"]
    onnxruntime.disable_telemetry_events()
    network = archive.read(f"onnx/3d_fullres/{recipe['networks'][0]}")
    session = onnxruntime.InferenceSession(network, providers=["CPUExecutionProvider"])
    (logits,) = session.run(["logits"], {"image": tile[None, None].astype(np.float32)})
    assert np.mean(load("mask.nii") == np.array(recipe["mask_values"])[logits[0].argmax(0)].T) >= 0.999
    assert np.mean(load("mask.nii") == 850) > 0.01


def test_a_predictor_takes_arrays_and_images_and_gives_their_kind(expected):
    ok("export", "-o", "model.zip")
    predictor = autoseg.Predictor("model.zip")
    Path("model.zip").unlink()
    holes = IMAGE.astype(np.float32)
    holes[0, 0, 0] = np.nan
    assert np.array_equal(predictor(holes, affine=AFFINE), expected)
    assert np.isnan(holes[0, 0, 0])
    assert np.array_equal(predictor(IMAGE[::-1, ::-1].T, spacing=(3, 2, 2)), expected[::-1, ::-1].T)
    turned = nibabel.load("scans/a.nii").as_reoriented(ORIENTATIONS[37])
    mask = predictor(turned)
    assert np.array_equal(mask.affine, turned.affine)
    nibabel.save(mask, "mask.nii")
    assert np.array_equal(nibabel.as_closest_canonical(nibabel.load("mask.nii")).dataobj, expected)
    result = predictor.segment(image := sitk.DICOMOrient(sitk.ReadImage("scans/a.nii"), "SPL"), probabilities=True)
    assert result.mask.IsSameImageGeometryAs(image)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.DICOMOrient(result.mask, "RAS")).T, expected)
    assert np.array_equal(np.array([0, 205, 850])[result.probabilities.argmax(0)], sitk.GetArrayFromImage(result.mask))
    for image, geometry in ((IMAGE, {}), (IMAGE[0], {"affine": AFFINE}), (IMAGE, {"spacing": (1, 0, 1)}), ("a", {})):
        with pytest.raises(autoseg.AutosegError):
            predictor(image, **geometry)


def rows():
    return list(csv.DictReader(Path("masks/volumes.csv").read_text("utf-8-sig").splitlines()))


def test_the_table_has_every_masks_volumes_with_the_doubtful_first(expected):
    noise = np.random.default_rng(0).normal(0, 150, IMAGE.shape)
    save(Path("scans/=1+1.nii"), IMAGE + noise)
    save(Path("scans/empty.nii"), 0 * IMAGE)
    for shard in ("1/2", "2/2"):
        ok(*PREDICT, "masks", "--shard", shard)
    assert [row["case"] for row in rows()] == ["empty", "'=1+1", "a"]
    assert float(rows()[2]["label 850 (ml)"]) == pytest.approx(np.sum(expected == 850) * 0.012)
    Path("masks/volumes.csv").write_text("my notes")
    assert "volumes.new.csv" in ok(*PREDICT, "masks")
    assert Path("masks/volumes.csv").read_text() == "my notes"


def test_probabilities_and_previews_are_added_to_finished_masks(workspace):
    save(Path("scans/a.nii"), np.pad(IMAGE.repeat(2, 0), 3), AFFINE @ np.diag([-0.5, 1, 1, 1]))
    ok(*PREDICT, "masks")
    ok(*PREDICT, "masks", "--probabilities", "--preview")
    maps = nibabel.load("masks/probabilities/a.nii.gz")
    assert np.array_equal(maps.affine, nibabel.load("scans/a.nii").affine)
    assert np.allclose(maps.get_fdata().sum(-1), 1, atol=1e-3)
    assert np.array_equal(np.array([0, 205, 850])[maps.get_fdata().argmax(-1)], load("masks/a.nii"))
    assert np.ptp(np.asarray(Image.open("masks/previews/a.png")), axis=-1).max() > 100  # it has colour
    assert "kept 1" in ok(*PREDICT, "masks", "--probabilities", "--preview")
    save(Path("scans/a.nii"), IMAGE)
    ok(*PREDICT, "masks")
    assert not list(Path("masks").glob("p*/a.*"))  # they were of the scan before
