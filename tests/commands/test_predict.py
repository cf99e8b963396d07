import shutil
import unicodedata
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import autoseg
from tests.helpers import AFFINE, MASKS, ORIENTATIONS, balls, dice, load, ok, read, refused, save

IMAGE, TRUTH = balls(100, values=(205, 850))
PREDICT = ("predict", "-i", "scans", "-o", "masks")


@pytest.fixture
def scan(workspace):
    return save(Path("scans/a.nii.gz"), IMAGE)


def masks():
    return sorted(path.name for path in Path("masks").glob(MASKS))


def test_every_orientation_gives_the_same_mask_on_its_own_grid(scan):
    for number, orientation in enumerate(ORIENTATIONS):
        nibabel.save(nibabel.load(scan).as_reoriented(orientation), f"scans/{number}.nii")
    ok(*PREDICT)
    expected = load("masks/a.nii.gz")
    assert dice(expected == 850, TRUTH == 850) > 0.9
    for number in range(48):
        mask = nibabel.load(f"masks/{number}.nii")
        assert np.array_equal(mask.affine, nibabel.load(f"scans/{number}.nii").affine)
        assert np.array_equal(nibabel.as_closest_canonical(mask).dataobj, expected)


def test_a_finer_scan_in_a_frame_of_zeros_gets_its_mask_in_the_same_place(workspace):
    def finer(array, order):
        return np.pad(
            ndimage.zoom(array, (2, 3, 2), order=order, grid_mode=True, mode="nearest"), [(9, 2), (0, 5), (4, 0)]
        )

    save(Path("scans/a.nii"), finer(IMAGE, 0), AFFINE @ np.diag([1 / 2, 1 / 3, 1 / 2, 1]))
    ok(*PREDICT)
    mask, truth = load("masks/a.nii") > 0, finer(TRUTH, 0) > 0
    assert dice(mask, truth) > 0.9
    assert np.allclose(ndimage.center_of_mass(mask), ndimage.center_of_mass(truth), atol=0.4)


def test_odd_but_valid_scans(scan):
    holes = IMAGE.astype(np.float64)
    holes[0, 0, :3] = np.nan, np.inf, -np.inf
    for name, array in {"4d": IMAGE[..., None], "holes": holes, "slice": IMAGE[..., 8:9], "zero": 0 * IMAGE}.items():
        save(Path(f"scans/{name}.nii"), array)
    ok(*PREDICT)
    assert np.array_equal(load("masks/4d.nii"), load("masks/a.nii.gz"))
    assert dice(load("masks/holes.nii") > 0, TRUTH > 0) > 0.9
    assert load("masks/slice.nii").shape == (24, 22, 1)
    assert not load("masks/zero.nii").any()


def test_masks_take_their_scans_names(scan):
    for name in ("b_0000.nii.gz", "c_0001.nii.gz", "c_0002.nii.gz", "d 1.2 [red].NII.GZ", "._e.nii.gz"):
        shutil.copy(scan, Path("scans", name))
    Path("scans/é.nii.gz").symlink_to(scan.resolve())
    ok(*PREDICT)
    names = [unicodedata.normalize("NFC", name) for name in masks()]
    assert names == ["a.nii.gz", "b.nii.gz", "c_0001.nii.gz", "c_0002.nii.gz", "d 1.2 [red].NII.GZ", "é.nii.gz"]


def test_bad_scans_are_named_and_the_others_finish(scan):
    Path("scans/cut.nii.gz").write_bytes(scan.read_bytes()[:900])
    save(Path("scans/mr.nii"), (IMAGE - IMAGE.mean()) / IMAGE.std())
    save(Path("scans/two.nii"), np.stack([IMAGE] * 2, -1))
    save(Path("scans/wide.nii"), IMAGE, np.diag([900, 900, 900, 1]))
    save(Path("scans/twin.nii"), IMAGE)
    save(Path("scans/twin.nii.gz"), IMAGE)
    save(Path("scans/z.nii"), IMAGE)
    text = refused(*PREDICT)
    for cause in (
        "cut.nii.gz is empty, cut short",
        "Hounsfield",
        "two has 2 channels",
        "900x900x900 mm",
        "would share",
    ):
        assert cause in text
    assert masks() == ["a.nii.gz", "z.nii"]
    ok("predict", "-i", "scans/mr.nii", "-o", "masks", "--skip-intensity-check")


def test_scans_and_labels_are_never_overwritten(scan, workspace):
    label = save(Path("labels/a.nii.gz"), TRUTH)
    before = scan.read_bytes(), label.read_bytes()
    training = Path(read(workspace / "plan.json")["dataset"]) / "labels"
    for source, target in (("scans", "scans"), (scan, "scans"), (scan, scan), ("scans", training)):
        assert "Choose another -o" in refused("predict", "-i", source, "-o", target, "--overwrite")
    assert "did not make it" in refused("predict", "-i", "scans", "-o", "labels")
    assert (scan.read_bytes(), label.read_bytes()) == before
    ok("predict", "-i", "scans", "-o", "labels", "--overwrite")
    assert Path("labels/replaced/1/a.nii.gz").read_bytes() == before[1]


def test_a_mask_is_kept_only_if_this_model_made_it_from_this_scan(scan):
    assert "Wrote 1 mask" in ok(*PREDICT)
    assert "Wrote 0 masks" in ok(*PREDICT)
    image, truth = balls(101)
    save(scan, image)
    ok(*PREDICT)
    assert dice(load("masks/a.nii.gz") > 0, truth > 0) > 0.9
    ok("train", "--fold", 0, "--steps", 1)
    assert "Wrote 1 mask" in ok(*PREDICT)


def test_a_corrected_mask_is_the_users(scan):
    ok(*PREDICT)
    corrected = save(Path("masks/a.nii.gz"), TRUTH).read_bytes()
    assert "left as it is" in ok(*PREDICT, "--fast")
    save(scan, balls(101)[0])
    assert "you have corrected" in refused(*PREDICT)
    assert Path("masks/a.nii.gz").read_bytes() == corrected


def test_only_folds_of_one_budget_are_ensembled(scan):
    ok("train", "--fold", 1, "--steps", 80)
    ok("train", "--fold", "2,all", "--steps", 1)
    text = ok(*PREDICT)
    assert "folds 0, 1." in text
    assert "differs: fold 2" in text
    assert dice(load("masks/a.nii.gz") == 850, TRUTH == 850) > 0.9
    assert "differ in plan or budget" in refused(*PREDICT, "--folds", "0,2")
    assert "no finished fold 3" in refused(*PREDICT, "--folds", "3")


def test_damaged_weights_are_named(scan, workspace):
    (workspace / "models/3d_fullres/fold_0/weights.safetensors").write_bytes(b"junk")
    assert "weights.safetensors is missing, damaged" in refused(*PREDICT)


def test_one_scan_to_one_named_file_from_python(scan):
    assert autoseg.predict(scan, "mask.nii", precision="bf16") == {"a": Path("mask.nii")}
    assert dice(load("mask.nii") > 0, TRUTH > 0) > 0.9


def test_the_demo_ends_with_the_dice_and_an_overlay(capsys):
    evaluation = autoseg.demo("show", time=12)
    assert len(evaluation.labels) == 4
    last = capsys.readouterr().out.splitlines()[-2:]
    assert f"{evaluation.mean['dice']:.3f}" in last[0]
    assert Image.open(last[1].removeprefix("Overlay: ")).mode == "RGB"
    assert "holds other files" in refused("demo", "show/scans")


def test_training_labels_behind_a_link_are_never_overwritten(dataset):
    (dataset / "labels").rename("elsewhere")
    (dataset / "labels").symlink_to(Path("elsewhere").resolve())
    ok("plan", dataset, "--time", "20s")
    ok("train", "--fold", "all", "--steps", 1)
    assert "holds the training data" in refused("predict", "-i", dataset / "images", "-o", "elsewhere", "--overwrite")
