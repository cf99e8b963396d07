import pytest
import torch

from autoseg.inference.handovers.saliency import _box_around
from autoseg.plans.handover import Saliency


@pytest.mark.parametrize(("label", "end"), [("pancreas", 23), ("tumour", 39)])
def test_a_box_keeps_an_organs_small_pieces_and_every_lesion_but_no_far_stray(label, end):
    mask = torch.zeros(8, 8, 41, dtype=torch.bool)
    mask[2:6, 2:6, 3:11] = mask[3, 3, 22] = mask[3, 3, 38] = True
    saliency = Saliency(label=label, margin=4, phases=(1, 3, 4), coarse_weight=0.3, rounds=10, agreement=0.99, reach=12)
    assert _box_around(mask, saliency) == (slice(2, 6), slice(2, 6), slice(3, end))
