import csv
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from autoseg.cells.images import slide_of
from autoseg.cells.nucleus import segment_cell
from tests.cells.drawn import draw_cell, herlev_like
from tests.helpers import DATA, dice, needs_data, ok, refused


def table(path):
    return {row["image"]: row for row in csv.DictReader(Path(path).read_text("utf-8-sig").splitlines())}


def test_drawn_cells_have_their_nucleus_and_cytoplasm_found_and_measured():
    Path("cells").mkdir()
    truths = {}
    for seed in range(1000, 1016):
        image, truths[seed] = draw_cell(seed)
        Image.fromarray(image).save(f"cells/{seed}.bmp")
    ok("cells", "segment", "-i", "cells", "-o", "out", "--pixel-size", 0.2)
    masks = {seed: np.asarray(Image.open(f"out/{seed}.png")) for seed in truths}
    assert np.mean([dice(masks[seed] == 2, truth == 2) for seed, truth in truths.items()]) > 0.95
    assert min(dice(masks[seed] > 0, truth > 0) for seed, truth in truths.items()) > 0.9
    for seed, truth in truths.items():
        row = table("out/cells.csv")[f"{seed}.bmp"]
        assert float(row["nucleus_area"]) == pytest.approx(np.sum(truth == 2) * 0.04, rel=0.1)
        assert float(row["nucleus_to_cell"]) == pytest.approx(np.sum(truth == 2) / np.sum(truth > 0), rel=0.15)


def test_herlevs_masks_are_no_cells_and_a_bad_image_stops_no_other():
    herlev_like("cells", (1, 1, 1))
    Path("cells/cut.png").write_bytes(b"")
    Image.fromarray(np.random.default_rng(0).normal(200, 3, (50, 50)).astype(np.uint8)).save("cells/=blank.png")
    assert "cut.png is empty" in refused("cells", "segment", "-i", "cells", "-o", "out")
    assert len(list(Path("out").rglob("[!.]*.png"))) == len(rows := table("out/cells.csv")) == 4
    assert rows["'=blank.png"]["nucleus_area"] == ""
    assert "Choose another -o" in refused("cells", "segment", "-i", "cells", "-o", "cells")
    for _ in range(2):
        ok("cells", "segment", "-i", "cells/light_dysplastic", "-o", "cells/light_dysplastic/out")
    assert len(table("cells/light_dysplastic/out/cells.csv")) == 1
    ok("cells", "segment", "-i", next(Path("cells").glob("normal*/*.BMP")), "-o", "one.png")
    assert np.unique(Image.open("one.png")).tolist() == [0, 1, 2]


@needs_data
def test_a_carcinomas_nucleus_takes_more_of_its_cell_than_a_normal_one():
    ratios = {}
    for kind in ("normal_intermediate", "carcinoma_in_situ"):
        ok("cells", "segment", "-i", DATA / "Herlev" / kind, "-o", kind)
        ratios[kind] = [float(row["nucleus_to_cell"]) for row in table(f"{kind}/cells.csv").values()]
    assert 0 < min(ratios["normal_intermediate"]) <= max(ratios["normal_intermediate"]) < 0.15
    assert min(ratios["carcinoma_in_situ"]) > 0.15


@pytest.mark.skipif(bool(find_spec("torchvision")), reason="the extra is installed")
def test_training_without_the_extra_says_how_to_install_it():
    assert "pip install '.[cells]'" in refused("cells", "train", herlev_like("cells", (1, 1, 1)))


def test_a_nucleus_is_parted_from_a_darker_neighbour_that_touches_it():
    y, x = np.indices((110, 120))
    nucleus = np.hypot((y - 55) / 24, (x - 56) / 30) < 1
    image = np.where(nucleus[..., None], (130, 100, 150), (190, 180, 200))
    image[np.hypot(y - 40, x - 112) < 32] = 80, 60, 120
    image = np.clip(image + np.random.default_rng(0).normal(0, 5, image.shape), 0, 255).astype(np.uint8)
    for zoom in (1, 5):
        mask = segment_cell(image.repeat(zoom, 0).repeat(zoom, 1))
        assert dice(mask[::zoom, ::zoom] == 2, nucleus) > 0.95


def test_herlevs_overlapping_fields_are_one_slide():
    names = "148848523-148848538-001.BMP", "148848523-148848559-002.BMP", "patient-3-cell7.png"
    assert [slide_of(Path(name)) for name in names] == ["148848523", "148848523", "patient-3"]
