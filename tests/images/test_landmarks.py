from pathlib import Path

import numpy as np

from autoseg.images.landmarks import landmarks_of, overlapping
from autoseg.plans.provenance import History, Seen
from tests.helpers import balls, ok, plain_dataset, read, save


def noise(seed, shape=(20, 40, 60)):
    return np.random.default_rng(seed).integers(0, 200, shape)


def test_the_choice_of_landmarks_is_that_which_models_have_stored():
    ramp = np.arange(24_000).reshape(20, 30, 40) ** 2 % 251
    assert landmarks_of(ramp).split()[:2] == ["a9cc7145", "1c0a04b7"]


def test_only_crops_of_one_scan_overlap():
    scans = {"left": noise(0)[..., :40], "right": noise(0)[2:, :, 10:].astype(np.float32), "other": noise(1)}
    scans |= {"blank": np.zeros((9, 9, 30)), "also blank": np.zeros((9, 9, 20)), "narrow": noise(0)[..., :5]}
    assert overlapping({name: landmarks_of(scan) for name, scan in scans.items()}) == [("left", "right")]


def test_phantoms_on_the_same_noise_do_not_overlap():
    scans = {str(seed): noise(0, (16, 22, 24)) + 300 * balls(seed)[1].T for seed in range(6)}
    assert not overlapping({name: landmarks_of(scan) for name, scan in scans.items()})


def test_overlapping_crops_are_one_patient():
    plain_dataset(Path("data"), 4)
    for name, box in (("upper", np.s_[:, :, :12]), ("lower", np.s_[:, 2:, 5:])):
        for folder, array in zip(("images", "labels"), balls(9), strict=True):
            save(Path(f"data/{folder}/{name}.nii.gz"), array[box])
    ok("plan", "data", "--time", "20s")
    assert ["lower", "upper"] in [split["val"] for split in read("runs/data/splits.json")]


def test_some_of_a_scans_slices_rule_out_only_a_new_scan():
    history = History(trainings=(Seen.of(["content"], landmarks_of(noise(0, (64, 40, 60))).split(), "salt"),))
    assert history.rules_out(landmarks_of(noise(1, (64, 40, 60))[::8]))
    assert not history.rules_out(landmarks_of(noise(0, (64, 40, 60))[3::8]))
    assert not history.rules_out(landmarks_of(np.zeros((8, 40, 60))))
