"""The metrics against closed forms and against other implementations, through `evaluate`."""

import csv
import math
from pathlib import Path

import nibabel
import numpy as np
import pytest
import surface_distance
from PIL import Image
from scipy import ndimage
from skimage.metrics import structural_similarity

from tests.helpers import DATA, needs_data, ok, read, refused, save

SPACING = np.array([0.5, 0.8, 2.0])


def scores_of(reference, prediction, spacing=SPACING, *options):
    for name, mask in (("reference", reference), ("prediction", prediction)):
        save(Path(f"{name}.nii"), mask.astype(np.uint8), np.diag([*spacing, 1]))
    ok("evaluate", "-p", "prediction.nii", "-r", "reference.nii", "--json", "scores.json", *options)
    return read("scores.json")["labels"]


def ball(radius, shift=(0, 0, 0), shape=(160, 100, 40)):
    points = (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) * SPACING
    return np.linalg.norm(points - shift, axis=-1) < radius


def test_concentric_balls_lie_their_radii_apart():
    """To half of the thickest voxel. The nearest point of a staircase is nearer than that of its ball."""
    scores = scores_of(ball(24), ball(30), SPACING, "--tolerance", 3)["1"]
    assert (scores["hd95"], scores["assd"]) == pytest.approx((6, 6), abs=1)
    assert scores["nsd"] == 0
    assert scores["volume_error"] == pytest.approx(4 / 3 * math.pi * (30**3 - 24**3) / 1000, rel=0.01)
    assert scores_of(ball(24), ball(30), SPACING, "--tolerance", 8)["1"]["nsd"] == 1


@pytest.mark.parametrize("axis", range(3))
def test_a_shifted_ball_has_evenly_spread_distances_along_any_axis(axis):
    """By Archimedes' hat-box theorem: from 0 to the shift."""
    scores = scores_of(ball(28), ball(28, 8 * np.eye(3)[axis]), SPACING, "--tolerance", 4)["1"]
    assert (scores["hd95"], scores["assd"]) == pytest.approx((0.95 * 8, 4), abs=0.8)
    assert scores["nsd"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("axis", range(3))
def test_a_box_that_is_longer_by_8_mm(axis):
    cube = np.zeros((110, 70, 30), bool)
    cube[2:82, 2:52, 2:22] = True  # 40 mm each way
    longer = cube | np.roll(cube, round(8 / SPACING[axis]), axis)
    scores = scores_of(cube, longer, SPACING, "--tolerance", 0)["1"]
    total = 2 * 6 * 40**2 + 4 * 40 * 8
    # The far face lies 8 mm off, the added walls 4 on average, and the hidden face as far as its nearest wall.
    summed = 40**2 * 8 + 4 * 40 * 8 * 4 + (40**3 - 24**3) / 6
    assert scores["hd95"] == pytest.approx(8)
    assert scores["assd"] == pytest.approx(summed / total, rel=0.04)
    assert scores["nsd"] == pytest.approx(2 * 5 * 40**2 / total, abs=0.02)  # the rim counts as shared
    assert scores["volume_error"] == pytest.approx(40 * 40 * 8 / 1000)


def test_a_label_that_one_mask_lacks_is_a_diagonal_away():
    scores = scores_of(ball(10), 2 * ball(10))
    for label in scores.values():
        assert (label["hd95"], label["assd"], label["nsd"]) == pytest.approx((80 * 3**0.5, 80 * 3**0.5, 0))
    assert [scores[key]["lesion_recall"] for key in "12"] == [0, None]


def test_lesions_are_counted_whatever_their_size():
    reference = ball(12) | ball(3, (25, 0, 0)) | ball(3, (-25, 0, 0)) | ball(3, (0, 25, 0))
    prediction = ball(11) | ball(3, (26, 0, 0)) | ball(3, (-25, 5, 0)) | ball(3, (0, -25, 0)) | ball(3, (0, 0, 25))
    scores = scores_of(reference, prediction)["1"]
    assert (scores["lesion_recall"], scores["lesion_precision"]) == (2 / 4, 2 / 5)


def test_cldice_sees_a_gap_but_not_a_width():
    thin, wide = np.zeros((2, 100, 15, 15), bool)
    thin[:, 6:9, 6:9] = wide[:, 5:10, 5:10] = True
    assert scores_of(thin, wide)["1"]["cldice"] == 1
    wide[40:60] = False
    assert scores_of(thin, wide)["1"]["cldice"] == pytest.approx(2 * 0.8 / 1.8, abs=0.01)


def test_mse_and_ssim_are_scikit_images():
    reference, prediction = ball(20), ball(22, (3, 1, 0))
    scores = scores_of(reference, prediction)["1"]
    similarity = structural_similarity(1.0 * reference, 1.0 * prediction, data_range=1, full=True)[1].mean()
    assert (scores["mse"], scores["ssim"]) == pytest.approx((np.mean(reference != prediction), similarity), abs=1e-5)


def test_pictures_have_outlines_and_names_stay_text_in_the_csv():
    for folder, radius, value in (("truth", 20, 255), ("masks", 26, 1)):
        Path(folder).mkdir()
        disc = np.hypot(*(np.indices((80, 80)) - 39.5)) < radius
        Image.fromarray(value * disc.astype(np.uint8)).save(f"{folder}/=1+1.png")
    ok("evaluate", "-p", "masks", "-r", "truth", "--csv", "scores.csv", "--json", "scores.json", "--html", "s.html")
    assert read("scores.json")["mean"]["volume_error"] == pytest.approx(math.pi * (26**2 - 20**2), rel=0.02)
    (row,) = csv.DictReader(Path("scores.csv").read_text("utf-8-sig").splitlines())
    assert (row["case"], row["label"]) == ("'=1+1", "255")
    assert (float(row["hd95"]), float(row["assd"])) == pytest.approx((6, 6), abs=0.6)
    ok("evaluate", "-p", "masks", "-r", "truth", "--csv", "scores.csv")
    Path("scores.csv").write_text(Path("scores.csv").read_text() + "my note")
    assert "Choose another name" in refused("evaluate", "-p", "masks", "-r", "truth", "--csv", "scores.csv")


def deepminds(reference, prediction, spacing, tolerance=2):
    distances = surface_distance.compute_surface_distances(reference, prediction, spacing)
    weights = [distances[f"surfel_areas_{side}"].sum() for side in ("gt", "pred")]
    return {
        "hd95": surface_distance.compute_robust_hausdorff(distances, 95),
        "assd": np.average(surface_distance.compute_average_surface_distance(distances), weights=weights),
        "nsd": surface_distance.compute_surface_dice_at_tolerance(distances, tolerance),
    }


@needs_data
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_real_masks_score_as_with_deepminds_surface_distance():
    image = nibabel.load(min(DATA.glob("Dataset101_AbdomenMR/labelsTr/*")))
    reference, spacing = np.asarray(image.dataobj).astype(np.uint8), np.array(image.header.get_zooms(), float)
    prediction = ndimage.rotate(reference, 5, order=0, reshape=False)
    for value, scores in scores_of(reference, prediction, spacing).items():
        expected = deepminds(reference == int(value), prediction == int(value), spacing)
        assert {metric: scores[metric] for metric in expected} == pytest.approx(expected, rel=0.01)
