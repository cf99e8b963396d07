from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from autoseg.images.label_maps import decide
from autoseg.inference.handovers.refinement import fuse
from autoseg.planners.label_facts import measure_labels, summarise_labels
from autoseg.plans.handover import Refinement
from autoseg.plans.labels import Labels
from autoseg.trainers import pasting
from autoseg.trainers.cache import Arrays
from tests.helpers import ok, read, refused, save, write

PLACES = np.moveaxis(np.indices((32, 32, 32)), 0, -1)


def ball(centre, radius):
    return np.linalg.norm(PLACES - centre, axis=-1) < radius


def organ_with(radius, centre=16):
    return np.where(ball(centre, radius), 2, ball(16, 13)).astype(np.uint8)


def paster_of(source):
    model = SimpleNamespace(
        configuration=SimpleNamespace(
            patch_size=(32, 32, 32), recipe=SimpleNamespace(augmentation=SimpleNamespace(hosts={20: 10}))
        ),
        learnt=Labels.from_values([10, 20]),
        preparation=SimpleNamespace(channels=[SimpleNamespace(normalisation="zscore")] * 2),
    )
    return pasting.Paster(model, {2: [0]}, lambda _: source)


def case_of(mask, planes=3):
    image = np.array([[-2, 1, 0], [0, 0, 3]], np.float32)[:, mask]
    return Arrays(image, np.stack([mask, *[0 * mask] * (planes - 1)]), np.empty((0, 4)))


@pytest.mark.parametrize(
    ("masks", "host"),
    [
        ([organ_with(radius) for radius in (1.5, 2, 3, 5)], 1),
        ([organ_with(radius) for radius in (3, 3.2, 3.5, 4)], None),  # a part of the organ, such as a ventricle
        ([organ_with(radius, 4) for radius in (1.5, 2, 3, 4)], None),  # beside it
        ([organ_with(radius) for radius in (3, 9, 10, 11)], None),  # most of it
    ],
)
def test_a_lesion_is_small_enclosed_and_of_any_size(masks, host):
    facts = summarise_labels([measure_labels(mask, (1, 1, 1)) for mask in masks])
    assert [label.host for label in facts] == [None, host]


def test_ignored_voxels_are_no_organ():
    cases = [{2: measure_labels(organ_with(radius), (1, 1, 1))[2]} for radius in (1.5, 2, 3, 5)]
    assert summarise_labels(cases)[0].host is None


@pytest.mark.parametrize("planes", [1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_a_copy_lies_in_the_organ_and_differs_from_it_as_the_lesion_did(monkeypatch, seed, planes):
    monkeypatch.setattr(pasting, "_SHIFTED", 0)
    source, (image, labels, *_) = case_of(organ_with(4), planes), case_of(mask := organ_with(0), planes)
    image[0] += 5 * mask  # this organ is brighter
    before = image.copy()
    paster_of(source).paste(np.random.default_rng(seed), image, labels)
    lesion, change = labels[0] == 2, image - before
    assert lesion.any() and np.array_equal(labels[0] > 0, mask > 0)
    assert not change[:, mask == 0].any()
    assert -1.5 < change[0, lesion].mean() < -0.4
    np.testing.assert_allclose(change[1], -3 * change[0], atol=1e-4)
    assert np.abs(change[0, ~lesion]).sum() < np.abs(change[0, lesion]).sum()
    assert planes == 1 or (labels[2].max() <= 128 and (labels[0] != labels[1])[labels[2] > 0].all())


def test_an_organ_changes_its_intensity_together_with_its_lesions(monkeypatch):
    monkeypatch.setattr(pasting, "_SHIFTED", 1)
    monkeypatch.setattr(pasting, "_LEAST_ROOM", 10**6)
    image, labels, *_ = source = case_of(mask := organ_with(4))
    before = image.copy()
    paster_of(source).paste(np.random.default_rng(0), image, labels)
    change = (image - before)[0]
    assert abs(change[16, 16, 16]) > 0.01
    np.testing.assert_allclose(change, change[16, 16, 16] * (mask > 0), atol=1e-6)


def test_a_block_with_ignored_voxels_stays_as_it_is():
    (mask := organ_with(0))[::2] = 3
    image, labels, *_ = case_of(mask % 3)
    labels[0], before = mask, image.copy()
    paster_of(case_of(organ_with(4))).paste(np.random.default_rng(0), image, labels)
    assert np.array_equal(image, before) and np.array_equal(labels[0], mask)


@pytest.mark.on_the_cpu
def test_lesions_are_pasted_by_default_and_a_run_repeats():
    for number, radius in enumerate((1.5, 2, 2.5, 3, 4, 5)):
        mask = 10 * organ_with(radius, 14 + number)
        image = np.array([-100, 100, 30])[mask // 10] + np.random.default_rng(number).normal(0, 5, mask.shape)
        save(Path(f"data/images/case{number}.nii"), image.astype(np.int16), np.eye(4))
        save(Path(f"data/labels/case{number}.nii"), mask, np.eye(4))
    for name in "ab":
        assert "'label 20' is pasted into" in " ".join(ok("plan", "data", "-w", name, "--time", "20s").split())
        ok("train", "--fold", 0, "-w", name, "--steps", 80, "--config", "3d_fullres")
    first, second = (read(f"{name}/models/3d_fullres/fold_0/validation.json")["labels"]["20"] for name in "ab")
    assert first == second and first["dice"] > 0.5
    assert not read("a/plan.json")["configurations"]["2d"]["recipe"]["augmentation"]["pasting"]
    plan = read("a/plan.json")
    plan["configurations"]["3d_refine"]["handover"]["hosts"] = {"20": 9}
    write("b/plan.json", plan)
    assert "hosts of 3d_refine" in refused("train", "--fold", 1, "-w", "b", "--steps", 1)
    plan = read("a/plan.json")
    for hosts in ({"20": 9}, {"20": 20}, {}):
        plan["configurations"]["3d_fullres"]["recipe"]["augmentation"]["hosts"] = hosts
        write("a/plan.json", plan)
        assert "hosts" in refused("train", "--fold", 1, "-w", "a", "--steps", 1)


def test_a_label_that_only_validation_cases_have_is_named():
    for number in range(4):
        save(Path(f"data/images/case{number}.nii"), (mask := organ_with(0 if number else 4)) * 100.0 + number)
        save(Path(f"data/labels/case{number}.nii"), mask)
    ok("plan", "data", "-w", "w", "--time", "20s")
    fold = next(number for number, split in enumerate(read("w/splits.json")) if "case0" in split["val"])
    assert "No training case of this fold has label 2" in ok("train", "--fold", fold, "-w", "w", "--steps", 1)


@pytest.mark.parametrize("regions", [False, True])
def test_the_fine_stage_decides_on_a_lesion_and_both_on_its_organ(regions):
    labels = Labels.from_values([1, 2])
    fine, coarse = torch.tensor([[0.02, 0.28, 0.7], [0.3, 0.69, 0.01]]).T, torch.tensor([[0.0, 1, 0], [1, 0, 0]]).T
    logits = fine.log()
    if regions:
        labels = Labels(targets={"organ": (1, 2), "lesion": (2,)}, regions_class_order=(1, 2))
        logits, coarse = (
            torch.stack([1 - fine[0], fine[2]]).logit(),
            torch.stack([1 - coarse[0], coarse[2]]),
        )
    rule = Refinement(margin_mm=5, coarse_weight=0.45, hosts={2: 1})
    assert decide(fuse(logits, coarse, rule, labels), regions=regions).tolist() == [2, 0]
    assert decide(fuse(logits, coarse, rule.replace(hosts={}), labels), regions=regions).tolist() == [1, 0]
