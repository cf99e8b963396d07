"""What `predict` does with the masks that it finds in its folder, and with scans that are not for its model."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from autoseg.storage.outputs import reserved
from tests.helpers import AFFINE, balls, load, ok, plain_dataset, read, refused, save, write

pytestmark = pytest.mark.usefixtures("workspace")
MASK = Path("out/ct.nii.gz")


def predict(source, *options):
    return "predict", "-i", source, "-o", "out", *options


def scan(path, seed):
    return save(Path(path), balls(seed)[0])


def rows():
    return {row["case"]: row for row in csv.DictReader(Path("out/volumes.csv").read_text("utf-8-sig").splitlines())}


@pytest.mark.parametrize("edited", [False, True])
def test_another_patients_mask_of_the_same_name_is_never_lost(edited):
    ok(*predict(scan("patient0/ct.nii.gz", 90)))
    if edited:
        save(MASK, balls(90)[1])
    first = MASK.read_bytes()
    assert "Choose another -o" in refused(*predict(scan("patient1/ct.nii.gz", 91)))
    shutil.move("patient0", "moved")
    assert "kept 1" in ok(*predict("moved/ct.nii.gz"))
    assert MASK.read_bytes() == first
    ok(*predict("patient1/ct.nii.gz", "--overwrite"))
    assert Path("out/replaced/1/ct.nii.gz").read_bytes() == first != MASK.read_bytes()


def test_the_mask_of_a_replaced_scan_moves_away_even_if_the_new_one_fails():
    ok(*predict(scan("ct.nii.gz", 90)))
    first = MASK.read_bytes()
    ok(*predict(scan("ct.nii.gz", 91), "--preview"))
    assert Path("out/replaced/1/ct.nii.gz").read_bytes() == first
    Path("ct.nii.gz").write_bytes(b"half a download")
    refused(*predict("ct.nii.gz"))
    assert not MASK.exists()
    assert not Path("out/previews/ct.png").exists()
    assert rows() == {}


def test_two_models_do_not_write_to_one_folder_at_once_but_shards_do():
    ok(*predict(scan("ct.nii.gz", 90)))
    (source,) = read("out/.autoseg/ct.nii.gz.json")["sources"].values()
    with reserved(Path("out"), source["model"]):
        ok(*predict(scan("b.nii.gz", 91)))
        assert "Another model is writing" in refused(*predict("b.nii.gz", "--fast"))
    Path("out/.autoseg/.writer-killed-0").touch()
    assert "another model, or of other options: ct.nii.gz" in ok(*predict("b.nii.gz", "--fast", "--quiet"))


def test_a_model_of_one_label_does_not_replace_masks_of_all():
    ok(*predict(scan("ct.nii.gz", 90)))
    before = MASK.read_bytes()
    ok("train", "--fold", 0, "--config", "rstn", "--steps", 1)
    ok("export", "--config", "rstn", "-o", "one.zip")
    text = refused(*predict("ct.nii.gz", "-m", "one.zip"))
    assert "'label 850' alone" in text
    assert "does not have (label 205)" in text
    assert MASK.read_bytes() == before


def test_no_model_replaces_the_labels_of_any_dataset(dataset):
    ok("export", "-o", "model.zip")
    image, truth = balls(90)
    case, label = save(Path("cases/p/p_ct.nii.gz"), image), save(Path("cases/p/p_seg.nii.gz"), truth)
    before = [path.read_bytes() for path in (label, *dataset.glob("labels/*"))]
    for source, target in ((dataset / "images", dataset / "labels"), (case, label)):
        assert "never writes to" in refused("predict", "-m", "model.zip", "-i", source, "-o", target, "--overwrite")
    assert [path.read_bytes() for path in (label, *dataset.glob("labels/*"))] == before
    for _ in range(2):  # predictions beside their scans are no dataset's labels
        ok("predict", "-m", "model.zip", "-i", dataset / "images/case0.nii.gz", "-o", dataset / "masks", "--overwrite")


def test_an_mr_model_refuses_a_ct():
    data = plain_dataset(Path("mr"), cases=2)
    for path in data.glob("images/*"):
        save(path, load(path) + np.int16(200))
    write(data / "dataset.json", {"channel_names": {"0": "T2"}})
    ok("plan", data, "-w", "w", "--time", "20s")
    ok("train", "-w", "w", "--fold", "all", "--steps", 1)
    ok("export", "-w", "w", "-o", "mr.zip")
    assert "looks like a CT" in refused(*predict(scan("ct.nii.gz", 90), "-m", "mr.zip"))
    ok(*predict("ct.nii.gz", "-m", "mr.zip", "--skip-intensity-check"))
    ok(*predict(data / "images", "-m", "mr.zip"))


def test_a_scan_or_result_far_from_the_training_cases_is_named_with_the_reason():
    for seed in range(80, 100):
        scan(f"scans/usual{seed}.nii", seed)
    save(Path("scans/large.nii"), balls(1)[0], AFFINE @ np.diag([3, 3, 3, 1]))
    ok("export", "-o", "model.zip")
    for _ in range(2):  # also when the masks are kept
        text = ok(*predict("scans", "-m", "model.zip", "--quiet"))
        assert "large is unlike" in text
    warnings = {case: row["warning"] for case, row in rows().items() if row["warning"]}
    assert list(warnings) == ["large"]
    assert "its coarsest spacing is 9 mm (in training: 3 to 3)" in warnings["large"]
    assert "'label 205' has" in warnings["large"]
