from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from tests import nnunet_models
from tests.helpers import balls, ok, read, refused, save, write

FOLD = Path("models/3d_fullres/fold_0")


def dice_of(workspace):
    return read(workspace / FOLD / "outcome.json")["dice"]


def network_of(workspace):
    return read(Path(workspace, "plan.json"))["configurations"]["3d_fullres"]["network"]


@pytest.mark.parametrize("source", ["archive", "workspace", "fold"])
def test_the_same_labels_are_known_from_the_first_step(trained, dataset, source):
    ok("export", "-w", trained, "-o", "model.zip")
    for path in dataset.glob("labels/*"):
        save(path, balls(int(path.name[4]), values=(205, 850))[1])
    ok("plan", dataset, "--time", "20s", "-w", "w")
    init = {"archive": "model.zip", "workspace": trained, "fold": trained / FOLD}[source]
    assert "2 of 2 labels keep" in ok("train", "--fold", 0, "-w", "w", "--steps", 1, "--init", init)
    assert dice_of(Path("w")) > 0.9
    assert "already trained" in ok("train", "--fold", 0, "-w", "w", "--steps", 1)


def test_other_labels_and_channels_start_from_the_models_weights(trained):
    for number in range(6):
        image, labels = balls(number + 20)
        save(Path(f"data/images/{number}.nii"), np.stack([image, image // 2], -1))
        save(Path(f"data/labels/{number}.nii"), np.minimum(labels, 1))
    for name, options in (("tuned", ["--init", trained]), ("scratch", [])):
        ok("plan", "data", "--time", "20s", "-w", name, *options)
        ok("train", "--fold", 0, "-w", name, "--steps", 1)
    given, tuned, scratch = (load_file(Path(w) / FOLD / "weights.safetensors") for w in (trained, "tuned", "scratch"))
    name = "decoder.stages.0.convs.0.conv.weight"
    assert (tuned[name] - given[name]).abs().max() < 0.01 < (scratch[name] - given[name]).abs().max()
    ok("train", "--fold", 0, "-w", "tuned", "--steps", 60)
    assert dice_of(Path("tuned")) > 0.9
    assert network_of("tuned") == network_of(trained)


@pytest.mark.parametrize("preset", ["auto", "nnunet"])
def test_nnunets_network_is_kept_and_its_labels_go_by_name(dataset, preset):
    folder = nnunet_models.write_model(
        "peer", "3d_fullres", nnunet_models.configuration((3, 2, 2), (16, 16, 16), residual=True)
    )
    write(dataset / "dataset.json", {"labels": {"rim": 1, "Core": 2}})
    ok("plan", dataset, "-w", "w", "--preset", preset, "--time", "1m", "--init", folder)
    assert (network_of("w")["name"], network_of("w")["features_per_stage"]) == ("resenc", [4, 8, 8])
    assert "1 of 2 labels keep" in ok("train", "--fold", 0, "-w", "w", "--steps", 2)
    ok("plan", dataset, "-w", "w", "--time", "1m")
    assert "plan DATASET --init" in refused("train", "--fold", 0, "-w", "w", "--steps", 2, "--init", folder)


def test_the_start_outlives_its_original_and_a_refusal_leaves_the_plan(trained, dataset):
    ok("export", "-w", trained, "-o", "model.zip")
    ok("plan", dataset, "--time", "20s", "-w", "w")
    before = read("w/plan.json")
    assert "no configuration '2d'" in refused("train", "--fold", 0, "-w", "w", "--config", "2d", "--init", "model.zip")
    assert read("w/plan.json") == before
    ok("plan", dataset, "--time", "20s", "-w", "w", "--init", "model.zip")
    Path("model.zip").unlink()
    assert "Starting from" in ok("train", "--fold", 0, "-w", "w", "--steps", 1)
    ok("export", "-w", "w", "-o", "own.zip")
    for own in ("w", "own.zip"):
        assert "has seen the cases" in refused("train", "--fold", 1, "-w", "w", "--init", own)
