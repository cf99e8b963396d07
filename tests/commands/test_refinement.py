"""`3d_refine`: the fine stage's start, its ROI, and how the two stages are averaged."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from autoseg.inference.handovers.refinement import fuse
from autoseg.networks.unet import UNet
from autoseg.planners.topology import topology_for
from autoseg.plans.handover import Refinement
from autoseg.plans.labels import Labels
from autoseg.trainers.transfer import copy_shared_levels
from tests.helpers import balls, dice, load, ok, read, save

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
