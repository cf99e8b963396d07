"""Our presets beside nnU-Net's planner: on its published plans, and on generated fingerprints.

python -m tests.benchmarks.plans [--count 50]
"""

import argparse
import contextlib
import io
import json
import subprocess
import tempfile
from pathlib import Path

import nibabel
import numpy as np

import autoseg
from tests.benchmarks.harness import DATA, PEER, hardware, peer_environment

PLANNERS = {
    "nnunet": "ExperimentPlanner",
    "resenc-m": "nnUNetPlannerResEncM",
    "resenc-l": "nnUNetPlannerResEncL",
    "resenc-xl": "nnUNetPlannerResEncXL",
}
# Runs in the peer's environment. The networks that it builds to count their feature maps need no real weights.
PEER_SCRIPT = """
import sys, torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.experiment_planning.experiment_planners.residual_unets.residual_encoder_unet_planners import *
for job in sys.argv[1:]:
    name, planner = job.split(":")
    with torch.device("meta"):
        globals()[planner](name, plans_name="plans").plan_experiment()
"""


def _decisions(entry, network, batch_dice, previous):
    shape = {key: network[key] for key in ("strides", "kernel_sizes", "features_per_stage")}
    sizes = {key: entry[key] for key in ("patch_size", "batch_size")}
    spacing = [float(f"{size:.7g}") for size in entry["spacing"]]
    return {"spacing": spacing, **sizes, **shape, "batch_dice": batch_dice, "previous_stage": previous}


def decisions_of_autoseg(plan):
    return {"axes": plan["preparation"]["axis_order"]} | {
        name: _decisions(entry, entry["network"], entry["recipe"]["batch_dice"], entry["previous_stage"])
        for name, entry in plan["configurations"].items()
    }


def decisions_of_nnunet(plans):
    decisions = {"axes": plans["transpose_forward"]}
    for name, own in plans["configurations"].items():
        entry = plans["configurations"].get(own.get("inherits_from"), {}) | own
        network = entry["architecture"]["arch_kwargs"]
        decisions[name] = _decisions(entry, network, entry["batch_dice"], entry.get("previous_stage"))
    return decisions


def agrees(folder, preset, theirs):
    with (
        tempfile.TemporaryDirectory() as workspace,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        plan = autoseg.plan(from_fingerprint=folder, workspace=workspace, preset=preset)
    ours, expected = (
        decisions_of_autoseg(plan.model_dump(mode="json")),
        decisions_of_nnunet(json.loads(theirs.read_text())),
    )
    for name in ours | expected:
        if ours.get(name) != expected.get(name):
            print(f"{folder.name} {preset} {name}:\n  ours   {ours.get(name)}\n  theirs {expected.get(name)}")
    return ours == expected


def generate(root, number):
    """In turn: near-isotropic volumes, thick axial, coronal and sagittal slices, and pictures."""
    rng = np.random.default_rng(number)
    cases, kind = int(rng.integers(5, 300)), number % 5
    spacing, shape = rng.uniform(0.4, 1.6) * rng.choice([1, 1, rng.uniform(1, 2.5)], 3), rng.integers(40, 600, 3)
    if 1 <= kind <= 3:
        spacing[kind - 1], shape[kind - 1] = spacing.max() * rng.uniform(2, 9), rng.integers(8, 120)
    spacings = spacing * rng.uniform(0.8, 1.2, (cases, 1))
    shapes = (shape * rng.uniform(0.8, 1.2, (cases, 3))).round().astype(int)
    if kind == 4:
        spacings[:], shapes = (999, 1, 1), shapes * (0, 3, 3) + (1, 0, 0)
    channels = range(rng.integers(1, 4))
    statistics = dict.fromkeys(("mean", "std", "median", "min", "max", "percentile_00_5", "percentile_99_5"), 1.0)
    fingerprint = {
        "spacings": spacings.tolist(),
        "shapes_after_crop": shapes.tolist(),
        "median_relative_size_after_cropping": 1.0,
        "foreground_intensity_properties_per_channel": dict.fromkeys(channels, statistics),
    }
    description = {
        "channel_names": dict.fromkeys(channels, "MR"),
        "labels": {"background": 0} | {f"organ{value}": value for value in range(1, rng.integers(2, 30))},
        "numTraining": cases,
        "file_ending": ".nii.gz",
    }
    name = f"Dataset{number + 1:03d}_Generated"
    for folder in (root / "raw" / name, root / "preprocessed" / name):
        folder.mkdir(parents=True)
        (folder / "dataset.json").write_text(json.dumps(description))
    (folder / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    for part in ("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz"):  # nnU-Net opens one image to choose its reader
        (path := root / "raw" / name / part).parent.mkdir()
        nibabel.save(nibabel.Nifti1Image(np.zeros((2, 2, 2), np.uint8), np.eye(4)), path)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50)
    count = parser.parse_args().count
    print(hardware())
    published = sorted(DATA.glob("nnunet-plans/*/plans-*.json"))
    same = sum(agrees(path.parent, path.stem.removeprefix("plans-"), path) for path in published)
    print(f"Published plans: {same} of {len(published)} agree.")
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [(generate(Path(scratch), number), list(PLANNERS)[number % 4]) for number in range(count)]
        command = [
            PEER / "python",
            "-c",
            PEER_SCRIPT,
            *(f"{folder.name}:{PLANNERS[preset]}" for folder, preset in jobs),
        ]
        subprocess.run(command, env=peer_environment(Path(scratch)), stdout=subprocess.DEVNULL, check=True)
        same = sum(agrees(folder, preset, folder / "plans.json") for folder, preset in jobs)
    print(f"Generated fingerprints: {same} of {count} agree.")


if __name__ == "__main__":
    main()
