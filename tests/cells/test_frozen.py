"""The default classifier. These need the extra `cells` too."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.cells.drawn import draw_cell, herlev_like
from tests.cells.test_segment import table
from tests.helpers import ok, read, refused, run

torchvision = pytest.importorskip("torchvision")
TRAIN = ("cells", "train", "data", "--size", 64)
CLASSIFY = ("cells", "classify", "-i", "data", "-o", "classes.csv")
MODELS = Path("runs/data/cells/models/resnet50")


@pytest.fixture
def seen(monkeypatch):
    """The images whose features are computed."""
    from autoseg.cells.features import FeatureExtractor

    paths, extract = [], FeatureExtractor.__call__
    monkeypatch.setattr(FeatureExtractor, "__call__", lambda self, path: paths.append(path) or extract(self, path))
    return paths


def test_all_folds_learn_from_features_that_are_computed_once(seen):
    herlev_like("data", (6, 6, 6))
    assert "cannot be met" in refused(*TRAIN, "--time", "0.01s")
    assert not MODELS.exists()
    ok(*TRAIN, "--folds", 3)
    scores = read("runs/data/cells/scores.json")
    assert len(scores["images"]) == 18
    assert scores["accuracy"] > 0.85

    seen.clear()
    next(Path("runs/data/cells/cache").rglob("*.safetensors")).write_bytes(b"cut")
    ok(*TRAIN, "--binary", "--folds", 3, "--fold", 0)
    assert len(seen) == 1

    shutil.rmtree("data/light_dysplastic")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 900, 3), np.uint8)).save("data/noise.png")
    assert "Do not trust the class of noise.png:" in ok(*CLASSIFY)
    rows = {Path(name).stem: row for name, row in table("classes.csv").items()}
    validated = read("runs/data/cells/scores.json")["images"]
    assert len(validated.keys() & rows.keys()) > 1
    for name in validated.keys() & rows.keys():
        found = [float(rows[name][f"p({kind})"]) for kind in ("normal", "abnormal")]
        assert found == pytest.approx(validated[name]["probabilities"], abs=1e-4)

    (MODELS / "fold_0/head.safetensors").write_bytes(b"cut")
    assert "head.safetensors is missing, damaged" in refused(*CLASSIFY)


def test_cells_that_differ_in_size_alone_are_told_apart_and_a_stopped_run_keeps_its_features(monkeypatch, seen):
    from autoseg.cells.frozen import Frozen

    for kind, side in (("small", 48), ("large", 72)):
        Path("data", kind).mkdir(parents=True)
        for seed in range(4):
            Image.fromarray(draw_cell(seed, 0.2)[0]).resize((side, side)).save(f"data/{kind}/s{seed}-{kind}.png")

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Frozen, "_check_pace", stop)
        assert run(*TRAIN).code == 130
    seen.clear()
    ok(*TRAIN, "--folds", 2)
    assert (len(seen), read("runs/data/cells/scores.json")["accuracy"]) == (7, 1)


def test_the_head_drops_sizes_that_mislead_and_copes_with_unknown_ones_and_absent_classes():
    from autoseg.cells.head import fit_head

    rng, labels = np.random.default_rng(0), np.tile([0, 2], 40)
    features = rng.normal(size=(80, 12))
    features[:, :4] += labels[:, None]
    features[::7, 4], features[:, 5], features[:, 6] = np.nan, np.nan, 3
    head = fit_head(features[:60], [4, 8], labels[:60], np.arange(60) // 2, 3, 0)
    probabilities = head.probabilities(head.likeness(features[60:]))
    assert not head.scale[4:].any()
    assert np.mean(probabilities.argmax(axis=1) == labels[60:]) >= 0.9
    assert probabilities[:, 1].max() < 1e-6
    one_slide = fit_head(features[:1], [4, 8], labels[:1], np.zeros(1), 3, 0)
    assert one_slide.probabilities(one_slide.likeness(features)).argmax(axis=1).tolist() == [0] * 80


@pytest.mark.parametrize("backbone", ["resnet50", "vgg16", "alexnet"])
def test_each_trunk_has_torchvisions_names_and_its_stated_widths(backbone):
    import torch

    from autoseg.cells.features import block_widths, trunk_of

    with torch.device("meta"):
        names = torchvision.models.get_model(backbone).state_dict().keys()
    trunk = trunk_of(backbone)
    assert trunk.state_dict().keys() < names
    assert [stage.shape[1] for stage in trunk(torch.zeros(1, 3, 64, 64)).values()] == block_widths(backbone)[:3]
