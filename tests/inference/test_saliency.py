import pytest
import torch

from autoseg.inference.handovers.saliency import _box_around
from autoseg.plans.handover import Saliency


@pytest.mark.parametrize(("label", "end"), [("pancreas", 15), ("tumour", 39)])
def test_a_box_leaves_out_an_organs_far_strays_and_no_lesion(label, end):
    mask = torch.zeros(8, 8, 41, dtype=torch.bool)
    mask[2:6, 2:6, 3:11] = mask[3, 3, 14] = mask[3, 3, 38] = True
    saliency = Saliency(
        label=label, margin=4, phases=(1, 3, 4), coarse_weight=0.3, rounds=10, agreement=0.99, least_part=0.25
    )
    assert _box_around(mask, saliency) == (slice(2, 6), slice(2, 6), slice(3, end))
