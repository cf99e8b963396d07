from pathlib import Path

import numpy as np
import pytest

from autoseg.plans.labels import Labels
from autoseg.trainers.look_alikes import look_alikes
from tests.helpers import fingerprint, ok, plan_for, read, save


def specks(name="lesion", **changes):
    facts = fingerprint((64, 192, 192), (0.6, 0.4, 0.4), thickness=1.5, labels=Labels(targets={name: (1,)}))
    return facts.replace(label_facts=[facts.label_facts[0].replace(**{"volume_mm3": 15, "one_organ": False} | changes)])


def test_specks_keep_their_spacing_and_get_many_small_patches():
    plan = plan_for(specks(), 600)
    configuration = plan.configurations[plan.default]
    assert (plan.default, configuration.spacing, configuration.network.norm) == ("3d_fullres", (0.6, 0.4, 0.4), "batch")
    assert configuration.batch_size >= 8 and configuration.recipe.lesion_dice
    assert configuration.window.scouted and configuration.window.mirror_axes == (0, 1, 2)


def test_a_side_in_a_few_cases_may_be_chance_and_only_stops_the_mirroring():
    recipe = plan_for(specks(side="left", cases=3), 600).configurations["3d_fullres"].recipe
    assert (recipe.look_alikes, recipe.augmentation.mirror_axes) == (True, ())


@pytest.mark.parametrize(
    "facts",
    [
        specks(side="left"),
        specks(one_organ=True),
        specks("gallbladder"),
        specks(tubular=True),
        specks(thickness_mm=3),
        specks(volume_mm3=1000),
    ],
)
def test_what_is_placed_tubular_thick_or_plentiful_is_no_speck(facts):
    configuration = plan_for(facts, 600).configurations["3d_fullres"]
    assert (configuration.recipe.look_alikes, configuration.network.norm) == (False, "instance")


@pytest.mark.parametrize("sign", [1, -1])
def test_look_alikes_stand_out_as_the_label_does_and_are_four_fifths_of_the_background_listed(sign):
    image, labelled = np.random.default_rng(0).normal(size=(1, 40, 40, 40)), np.zeros((40, 40, 40), bool)
    labelled[:2, :2, :2] = True
    image[0, labelled], image[0, 20, 20:30], image[0, 30, 20:30] = 9 * sign, 10 * sign, -10 * sign
    listed = look_alikes(image, labelled)
    assert listed[labelled].all() and listed[20, 20:30].all()
    assert listed.sum() == pytest.approx(8 + 400 / 0.8, abs=5)
    assert look_alikes(image, np.zeros_like(labelled)).all()


def test_beads_are_told_from_rods_as_bright_as_they_are():
    places = np.moveaxis(np.indices((48, 48, 40)), 0, -1)
    for number in range(6):
        rng = np.random.default_rng(number)
        beads = [np.linalg.norm(places - rng.uniform(6, 34, 3), axis=-1) < 2 for _ in range(1 + number % 2)]
        rods = [np.linalg.norm(places[..., :2] - rng.uniform(4, 44, 2), axis=-1) < 1.2 for _ in range(2)]
        image = 200 * np.any(beads + rods, 0) + rng.normal(50, 10, places.shape[:3])
        save(Path(f"data/images/case{number}.nii"), image.astype(np.int16), np.eye(4))
        save(Path(f"data/labels/case{number}.nii"), np.any(beads, 0).astype(np.uint8), np.eye(4))
    assert "the labels are specks" in " ".join(ok("plan", "data", "-w", "w", "--time", "20s").split())
    ok("train", "--fold", 0, "-w", "w", "--steps", 60)
    assert read("w/models/3d_fullres/fold_0/validation.json")["mean"]["dice"] > 0.7
    ok("report", "-w", "w")
    methods = Path("w/report.html").read_text()
    assert "It used batch normalisation." in methods and "background of a similar intensity" in methods
    assert "had its own Dice" in methods
    ok("plan", "data", "-w", "tuned", "--time", "20s", "--init", "w")
    first, tuned = (read(f"{name}/plan.json")["configurations"]["3d_fullres"] for name in ("w", "tuned"))
    assert tuned["recipe"]["look_alikes"] and tuned["batch_size"] >= 8
    assert tuned["network"] == first["network"] and tuned["recipe"]["learning_rate"] < first["recipe"]["learning_rate"]
