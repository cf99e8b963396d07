import numpy as np
import pytest

from autoseg.images import roi as regions
from autoseg.images.roi import body_mask, candidate_roi

Y, X = np.ogrid[-32:32, -32:32]
BODY, LUNG = (np.broadcast_to(radius**2 > Y**2 + X**2, (10, 64, 64)) for radius in (22, 12))


@pytest.mark.parametrize(
    ("air", "tissue", "noise"), [(-1000, 40, 15), (-150, 40, 0), (5, 300, 3)], ids=["CT", "clipped CT", "MR"]
)
def test_the_body_holds_its_lungs_and_little_air(air, tissue, noise):
    image = np.where(BODY & ~LUNG, tissue, air) + np.random.default_rng(0).normal(0, noise, BODY.shape)
    body = body_mask(image[None], 0.5)
    assert body[BODY].all()
    assert body.sum() < 1.2 * BODY.sum()


def test_a_region_is_dilated_in_millimetres_and_is_empty_where_nothing_was_found():
    found = np.zeros(BODY.shape, bool)
    assert candidate_roi(found, BODY, (4, 1, 1), None) is BODY
    assert not candidate_roi(found, BODY, (4, 1, 1), 8).any()
    found[5, 32, 32] = True
    expected = (4 * np.arange(-5, 5)[:, None, None]) ** 2 + Y**2 + X**2 <= 8**2
    assert np.array_equal(candidate_roi(found, BODY, (4, 1, 1), 8), expected)


def test_a_lung_that_the_edge_cuts_open_is_spanned_and_the_air_outside_is_not():
    chest = np.zeros((4, 12, 10), bool)
    chest[:, 2:10, :7] = True
    wall = chest.copy()
    wall[:, 4:8, :5] = False
    assert np.array_equal(regions.spanned(wall), chest)
