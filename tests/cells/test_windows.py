import hashlib

import numpy as np
import pytest

from autoseg.cells.model import Classifier
from autoseg.cells.nucleus import NUCLEUS, segment_cell
from autoseg.cells.windows import fine_tuning_input, frozen_inputs, usual_window
from autoseg.core.files import read_json
from tests.cells.drawn import draw_cell
from tests.examples import ROOT

RELEASED = read_json(ROOT / "tests/released/0bef061/classifier.json", Classifier).replace(size=64)


@pytest.mark.parametrize(("seed", "whole", "cropped"), [(1, "cbf9ddb0", "b16f6c7a"), (2, "37b6e71a", "16079d38")])
def test_a_released_classifier_sees_the_pixels_that_it_saw_then(seed, whole, cropped):
    """The digests are from 0bef061. Today's `cells segment` would move the first cell's crop."""
    windows = (fine_tuning_input(draw_cell(seed)[0], RELEASED.replace(crop=crop)) for crop in (None, 96))
    assert [hashlib.sha256(window).hexdigest()[:8] for window in windows] == [whole, cropped]


def test_the_nuclei_that_classifiers_of_format_2_rely_on_have_not_moved():
    """If this must change, stored classifiers need the earlier method under their format version."""
    areas = [np.sum(segment_cell(draw_cell(seed)[0]) == NUCLEUS) for seed in range(4)]
    assert areas == pytest.approx([918, 4606, 722, 472], abs=3)


def test_views_keep_the_scale_and_the_wider_one_shows_a_usual_image_whole():
    image, corner = np.full((60, 60, 3), 200, np.uint8), np.zeros((60, 60), bool)
    image[50:, 50:], corner[:4, :4] = 0, True
    assert usual_window([20, 60, 500]) == usual_window([20, 60, 70, 500]) == 64
    dark = (frozen_inputs(image, corner, RELEASED.replace(crop=64))[..., 0] < 100).sum(axis=(1, 2))
    assert dark.tolist() == pytest.approx([0, 0, 64, 64], abs=4)  # 10 pixels square, at four fifths
