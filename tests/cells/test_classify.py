"""These need the extra `cells`: `make test-cells`. ResNet-50's weights come from the Hugging Face hub."""

import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import autoseg
from tests.cells.drawn import herlev_like
from tests.cells.test_segment import table
from tests.examples import ROOT, run_examples
from tests.helpers import ok, read, refused, run

torchvision = pytest.importorskip("torchvision")
metrics = pytest.importorskip("sklearn.metrics")
TRAIN = ("cells", "train", "data", "--size", 64)
CLASSIFY = ("cells", "classify", "-i", "data", "-o", "classes.csv")


@pytest.fixture(autouse=True)
def data(empty_folder):
    herlev_like("data")


def test_resnet_learns_from_imagenets_weights_and_reports_scikit_learns_scores():
    text = ok(*TRAIN, "--backbone", "resnet50", "--steps", 30, "--folds", 3, "--fold", "0,1")
    assert "24 images of 3 classes, from 12 slides" in text
    scores = read("runs/data/cells/scores.json")
    assert set(Counter(name.rpartition("-")[0] for name in scores["images"]).values()) == {2}  # whole slides
    truth = [list(scores["classes"]).index(image["class"]) for image in scores["images"].values()]
    probabilities = np.array([image["probabilities"] for image in scores["images"].values()])
    assert scores["accuracy"] == np.mean(probabilities.argmax(1) == truth) > 0.7
    assert scores["mean"]["f1"] == pytest.approx(metrics.f1_score(truth, probabilities.argmax(1), average="macro"))
    assert scores["mean"]["auc"] == pytest.approx(metrics.roc_auc_score(truth, probabilities, multi_class="ovr"))
    page = Path("runs/data/cells/report.html").read_text()
    assert all(words in page for words in ("specificity", "true, by predicted", "<polyline", "AUC"))
    assert "fold 0, 1" in ok(*CLASSIFY)
    assert np.mean([name.startswith(row["class"]) for name, row in table("classes.csv").items()]) > 0.8
    assert "already trained" in ok(*TRAIN, "--fine-tune", "--steps", 30, "--folds", 3)


@pytest.mark.parametrize(("backbone", "file"), [("vgg16", "start.safetensors"), ("alexnet", "start.pth")])
def test_the_others_train_from_a_file_and_classify_as_they_validated(backbone, file):
    start = torchvision.models.get_model(backbone).state_dict()
    (torch.save if file.endswith("pth") else save_file)(start, file)
    ok(*TRAIN, "--backbone", backbone, "--weights", file, "--steps", 3, "--binary", "--crop", 96)
    trained = load_file(f"runs/data/cells/models/{backbone}/fold_0/weights.safetensors")
    assert 0 < (trained["features.0.weight"] - start["features.0.weight"]).abs().max() < 1e-3
    ok(*CLASSIFY)
    rows = {Path(name).stem: row for name, row in table("classes.csv").items()}
    for name, image in read("runs/data/cells/scores.json")["images"].items():
        found = [float(rows[name][f"p({kind})"]) for kind in ("normal", "abnormal")]
        assert found == pytest.approx(image["probabilities"], abs=1e-5)
        assert found[0] != 0.5
    assert "does not hold torchvision's resnet50" in refused(*TRAIN, "--weights", file, "--steps", 1)


def test_weights_that_cannot_be_had_are_an_error(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", offline)
    assert "cannot be fetched (no route)" in refused(*TRAIN, "--backbone", "alexnet")
    assert not Path("runs").exists()


@pytest.mark.on_the_cpu
def test_an_interrupted_run_ends_on_the_weights_of_an_unbroken_one(monkeypatch):
    from autoseg.cells import training

    command = (*TRAIN, "--weights", "random", "--steps", 3, "-w")
    ok(*command, "whole")
    draw = training.draw_batch
    with monkeypatch.context() as patch:
        patch.setattr(training, "draw_batch", lambda *given: signal.raise_signal(signal.SIGINT) or draw(*given))
        assert run(*command, "broken").code == 130
    ok(*command, "broken")
    whole, broken = (next(Path(name).rglob("weights.safetensors")).read_bytes() for name in ("whole", "broken"))
    assert whole == broken
    assert "cannot be met" in refused(*TRAIN, "--weights", "random", "--time", "0.1s", "-w", "whole")


@pytest.mark.on_the_cpu
def test_a_fine_tuning_that_diverges_goes_back_and_ends_as_an_unbroken_one(monkeypatch):
    from autoseg.cells import training

    command, augment = (*TRAIN, "--weights", "random", "--steps", 2, "--fold", "all", "-w"), training._augment
    ok(*command, "whole")
    factors = iter([1, torch.nan])
    monkeypatch.setattr(training, "_augment", lambda *given: augment(*given) * next(factors, 1))
    assert "diverged at step 2" in ok(*command, "broken")
    whole, broken = (next(Path(name).rglob("weights.safetensors")).read_bytes() for name in ("whole", "broken"))
    assert whole == broken


def test_rare_classes_are_drawn_as_often_and_specificity_counts_the_others():
    from autoseg.cells.scores import score_classes
    from autoseg.cells.training import draw_batch

    classes, rng = np.array([0] * 97 + [1] * 3), np.random.default_rng(0)
    assert np.mean([classes[draw_batch(rng, classes)] for _ in range(200)]) == pytest.approx(0.5, abs=0.03)
    own = score_classes(np.array([0, 0, 0, 1, 1]), np.eye(3)[[0, 0, 1, 1, 0]], "abc")["classes"]
    assert (own["b"]["specificity"], own["b"]["recall"], own["c"]["recall"], own["c"]["auc"]) == (
        2 / 3,
        0.5,
        None,
        None,
    )


def test_the_manuals_commands_run(monkeypatch):
    """On small inputs, and with two steps of a smaller network in place of each hour."""
    train = autoseg.train_cells

    def quick(*given, **options):
        shorter = {"backbone": "resnet50", "time": None, "steps": 2, "fold": 0} if options["fine_tune"] else {}
        return train(*given, **options | shorter | {"size": 64})

    monkeypatch.setattr(autoseg, "train_cells", quick, raising=False)
    Path("data").rename("Herlev")
    assert run_examples(ROOT / "docs/cells.md") == 4
    assert len(table("classes.csv")) == 24


def test_herlev_as_it_unpacks_and_a_class_of_one_slide_is_always_learnt():
    herlev_like("smear2005/New database pictures", (6, 6, 2))
    for number in range(3):
        Image.new("RGB", (50, 50)).save(f"smear2005/New database pictures/light_dysplastic/151-16{number}-009.BMP")
    text = ok("cells", "train", "smear2005", "--size", 64, "--steps", 1, "--weights", "random", "--folds", 2)
    assert "One slide alone has 'carcinoma_in_situ'" in text
    assert "from 7 slides" in text
    counts = {name: own["images"] for name, own in read("runs/smear2005/cells/scores.json")["classes"].items()}
    assert counts["carcinoma_in_situ"] == 0 < min(counts["light_dysplastic"], counts["normal_intermediate"])
