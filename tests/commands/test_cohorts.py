import threading
from pathlib import Path

import numpy as np
import pytest

from autoseg.inference import cohort, segmenting
from autoseg.inference.window import _Sweep
from tests.helpers import balls, dice, load, ok, read, refused, save


@pytest.fixture
def scans(workspace):
    for number in range(5):
        save(Path(f"scans/{number}.nii.gz"), balls(90 + number)[0])
    return "scans"


@pytest.mark.parametrize("first", [0, 1])
def test_shards_counted_from_0_or_from_1_cover_each_scan_once(scans, first):
    for number in range(first, first + 3):
        ok("predict", "-i", scans, "-o", f"part{number}", "--shard", f"{number}/3")
    assert sorted(path.name for path in Path().glob("part*/*.gz")) == [f"{number}.nii.gz" for number in range(5)]
    assert "Wrote 0 masks" in ok("predict", "-i", scans, "-o", "none", "--shard", "7/9")


@pytest.mark.parametrize("text", ["4/3", "0/0", "2", "-1/3", "a/b"])
def test_a_shard_that_is_none_is_refused(text):
    assert "is no shard" in refused("predict", "-i", "scans", "-o", "masks", "--shard", text)


def test_the_next_scan_is_read_while_this_one_runs_and_a_bad_one_stops_no_other(scans, monkeypatch):
    Path("scans/2.nii.gz").write_bytes(b"not a scan")
    second_is_read, load_scan, mask_of = threading.Event(), cohort.load_scan, segmenting.mask_of

    def loading(scan, channels):
        if scan.name == "1":
            second_is_read.set()
        return load_scan(scan, channels)

    monkeypatch.setattr(cohort, "load_scan", loading)
    monkeypatch.setattr(segmenting, "mask_of", lambda predictions: second_is_read.wait(20) and mask_of(predictions))
    assert "1 of 5 scans have no mask" in refused("predict", "-i", scans, "-o", "masks")
    for number in (0, 1, 3, 4):
        assert dice(load(f"masks/{number}.nii.gz") > 0, balls(90 + number)[1] > 0) > 0.9


def test_fast_skips_the_tiles_outside_the_body_and_makes_its_own_masks(workspace, monkeypatch):
    image, truth = balls(99)
    save(Path("wide.nii.gz"), np.pad(image, [(0, 90), (0, 90), (0, 0)], constant_values=-1000))
    tiles, cut = [], _Sweep._cut
    monkeypatch.setattr(_Sweep, "_cut", lambda self, batch: tiles.extend(batch) or cut(self, batch))
    ok("predict", "-i", "wide.nii.gz", "-o", "masks", "--exact")
    full = len(tiles)
    assert "Wrote 1 mask" in ok("predict", "-i", "wide.nii.gz", "-o", "masks", "--fast")
    assert len(tiles) - full < full / 8
    assert dice(load("masks/wide.nii.gz") > 0, np.pad(truth, [(0, 90), (0, 90), (0, 0)]) > 0) > 0.8


def test_select_makes_fast_the_default_only_where_it_loses_nothing(scans, workspace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("autoseg.inference.handovers.base._body", lambda scan, frame: np.indices(frame.shape)[0] < 6)
        ok("select")
    assert not read(workspace / "selection.json")["fast"]
    assert "fewer tiles" not in ok("predict", "-i", scans, "-o", "masks")
    for path in workspace.glob("models/3d_fullres/fold_0/validation/*"):
        save(path, load(path) * 0)
    assert "lose no Dice" in ok("select")
    assert "fewer tiles" in ok("predict", "-i", scans, "-o", "masks")
    assert "Wrote 5 masks" in ok("predict", "-i", scans, "-o", "masks", "--no-fast")
    assert "fewer tiles" not in ok("predict", "-i", scans, "-o", "exact", "--exact")
