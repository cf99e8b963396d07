"""`3d_refine`: the fine stage's start, its ROI, and how the two stages are averaged."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from autoseg.inference.handovers.refinement import drop_strays, fuse, grown, leniency
from autoseg.networks.unet import UNet
from autoseg.planners.topology import topology_for
from autoseg.plans.handover import Refinement
from autoseg.plans.labels import Labels
from autoseg.trainers.transfer import copy_shared_levels
from tests.helpers import balls, dice, load, ok, read, save, write

LABELS = Labels(targets={"left kidney": (1,), "right kidney": (2,), "tumour": (3,)})
RULE = Refinement(margin_mm=10, coarse_weight=0.45, anchored=("left kidney", "right kidney"))


def test_it_improves_on_its_coarse_stage_and_survives_export(cascades):
    shutil.copytree(cascades, "runs/balls")
    ok("train", "--fold", 0, "--config", "3d_refine", "--steps", 80)
    coarse, fine = (read(f"runs/balls/models/{name}/fold_0/outcome.json") for name in ("3d_lowres", "3d_refine"))
    assert fine["dice"] > coarse["dice"]
    assert fine["searched"]["recall"] > 0.99
    ok("export", "--config", "3d_refine", "-o", "model.zip")
    image, truth = balls(99, values=(205, 850))
    ok("predict", "-m", "model.zip", "-i", save(Path("new.nii.gz"), image), "-o", "masks")
    assert min(dice(load("masks/new.nii.gz") == value, truth == value) for value in (205, 850)) > 0.8


def fused(fine, coarse):
    return fuse(torch.tensor(fine).log()[:, None], torch.tensor(coarse)[:, None], RULE, LABELS).exp()[:, 0]


def test_the_stages_probabilities_are_averaged():
    expected = 0.55 * np.array([0.1, 0.6, 0.2, 0.1]) + 0.45 * np.array([0.4, 0.3, 0.2, 0.1])
    assert fused([0.1, 0.6, 0.2, 0.1], [0.4, 0.3, 0.2, 0.1]).tolist() == pytest.approx(expected)


def test_a_sure_fine_stage_can_add_a_lesion_but_cannot_swap_the_kidneys():
    sure_of_left = [0.01, 0.99, 0.0, 0.0]
    assert fused([0.005, 0.005, 0.0, 0.99], sure_of_left).argmax() == 3
    assert fused([0.005, 0.005, 0.99, 0.0], sure_of_left).argmax() == 1


@pytest.mark.parametrize(
    ("voxels", "threshold"),
    [
        ([1.0] * 8, 0.5),  # sure
        ([0.6] * 4 + [0.4] * 4, 0.3),  # its expected Dice is 0.6
        ([0.51] + [0.4] * 99, 0.15),
        ([0.45] * 8, 0.5),  # not found
    ],
)
def test_an_organ_in_doubt_needs_half_its_expected_dice_and_a_lesion_a_half(voxels, threshold):
    probabilities = torch.full((4, 10, 10, 100), 0.001)
    probabilities[1:, 0, 0, : len(voxels)] = torch.tensor(voxels)
    assert (-leniency(probabilities, RULE, LABELS)).sigmoid()[:, 0].tolist() == pytest.approx(
        [0.5, threshold, threshold, 0.5]
    )


def test_an_organ_in_doubt_grows_into_the_background_and_not_into_a_lesion():
    voxels = torch.tensor([[0.6, 0.4, 0, 0], [0.9, 0.1, 0, 0], [0, 0.4, 0, 0.6]]).T
    shifts = torch.tensor([[0.0], [1], [0], [0]])
    assert grown(voxels.log(), shifts, LABELS).argmax(0).tolist() == [1, 0, 3]
    regions = LABELS.replace(regions_class_order=(1, 2, 3))
    assert (grown(voxels[1:].logit(), shifts[1:], regions)[0] > 0).tolist() == [True, False, False]


def test_a_deeper_network_takes_a_shallower_ones_weights_level_by_level():
    shallow, deep = (
        UNet(topology_for((1, 1, 1), (side,) * 3).network("unet", (4, 8, 12, 16), (2,), 1), 1, 2) for side in (16, 32)
    )
    copy_shared_levels(shallow, deep)
    for ours, theirs in (
        (deep.encoder.stages[2], shallow.encoder.stages[2]),
        (deep.decoder.stages[-1], shallow.decoder.stages[-1]),
    ):
        assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    assert len(deep.decoder.stages) > len(shallow.decoder.stages)


@pytest.mark.parametrize(
    ("boxes", "left"),
    [
        ([np.s_[2:8, 2:8, 2:8], np.s_[20:23, 2:5, 2:5]], 216),  # a stray beside the organ
        ([np.s_[2:8, 2:8, 2:8], np.s_[20:26, 2:7, 2:7]], 366),  # either may be the organ
        ([np.s_[20:22, 2:4, 2:4]], 0),  # a crumb
        ([np.s_[:2, 2:4, 2:4]], 8),  # the tip of an organ that the scan cuts
    ],
)
def test_an_organ_loses_its_strays_and_a_lesion_nothing(boxes, left):
    probabilities = torch.zeros(4, 30, 12, 12)
    for box in boxes:
        probabilities[1][box] = 1
    probabilities[3, 28, 10, 10] = 1
    probabilities[0] = 1 - probabilities.sum(0)
    drop_strays(probabilities, RULE.replace(least_mm3={"left kidney": 200 * 125}), LABELS, (5, 5, 5))
    assert probabilities.sum((1, 2, 3)).tolist() == [30 * 144 - left - 1, left, 0, 1]


@pytest.mark.parametrize(("box", "kept"), [(np.s_[:2, 2:4, 2:4], False), (np.s_[:4, 2:6, 2:6], True)])
def test_a_doubtful_crumb_at_the_edge_of_a_scan_is_no_organ(box, kept):
    probabilities = torch.zeros(4, 30, 12, 12)
    probabilities[1][box] = 0.85
    probabilities[0] = 1 - probabilities.sum(0)
    drop_strays(probabilities, RULE.replace(least_mm3={"left kidney": 200 * 125}), LABELS, (5, 5, 5))
    assert bool(probabilities[1].any()) == kept


def test_the_methods_name_the_organs_whose_threshold_moves(dataset):
    write(dataset / "dataset.json", {"labels": {"background": 0, "pancreas": 1, "tumour": 2}})
    ok("plan", dataset, "-w", "w", "--time", "20s")
    ok("train", "--fold", 0, "-w", "w", "--config", "3d_refine", "--steps", 5)
    ok("report", "-w", "w")
    assert "For pancreas, the threshold against the background" in Path("w/report.html").read_text()
