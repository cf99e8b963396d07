"""Beside TotalSegmentator, with stand-in weights in its folder.

.peer/bin/pip install --no-deps totalsegmentator==2.18.0 dicom2nifti xmltodict pydicom

Its usage statistics are turned off, and it downloads nothing because every model that it asks for is there.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch

from autoseg.nnunet.public import MODELS
from tests.benchmarks.harness import AUTOSEG, DATA, PEER, timed
from tests.benchmarks.speed.inputs import ct
from tests.benchmarks.speed.shortcuts import exported, scans_of
from tests.helpers import dice, load, read, write
from tests.nnunet_models import reoriented, write_public

MODEL, TRAINER = MODELS["totalsegmentator"], "nnUNetTrainerNoMirroring__nnUNetPlans__3d_fullres"


def both_tools(home, scan):
    """Returns the usage and the mask of TotalSegmentator, and then of autoseg."""
    assert all((home / "nnunet/results" / part.folder / TRAINER).is_dir() for part in MODEL.parts)
    config = {"totalseg_id": "benchmark", "send_usage_stats": False, "prediction_counter": 0}
    (home / "config.json").write_text(json.dumps(config | {"statistics_disclaimer_shown": True}))
    environment = os.environ | {"TOTALSEG_HOME_DIR": str(home), "TOTALSEG_WEIGHTS_PATH": str(home / "nnunet/results")}
    theirs, ours = home / "theirs.nii.gz", home / "ours"
    program = PEER / "python", "-m", "totalsegmentator.bin.TotalSegmentator"
    return [
        (timed(*program, "-i", scan, "-o", theirs, "--ml", "-d", "cpu", env=environment), load(theirs)),
        (
            timed(AUTOSEG, "predict", "-m", "totalsegmentator", "-i", scan, "-o", ours, "--overwrite", env=environment),
            load(ours / "ct.nii.gz"),
        ),
    ]


def trained_parts(workspace, results):
    """Deals a trained model's labels to the five parts, so that each overlaps the next. Returns its spacing."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = exported(workspace, Path(scratch, "model"))
        plans, description = read(folder / "plans.json"), read(folder / "dataset.json")
        settings, count = plans["configurations"]["3d_fullres"], len(description["labels"]) - 1
        spacing, settings["spacing"] = np.take(settings["spacing"], plans["transpose_backward"]), [1.5] * 3
        for number, part in enumerate(MODEL.parts):
            target = shutil.copytree(folder, results / part.folder / TRAINER)
            write(target / "plans.json", plans)
            labels = {name: value for value, name in enumerate(("background", *part.labels))}
            write(target / "dataset.json", description | {"labels": labels})
            checkpoint = torch.load(path := target / "fold_0/checkpoint_final.pth")
            rows = [0, *(1 + (2 * number + step) % count for step in range(3 if number < 3 else 1))]
            for name, tensor in checkpoint["network_weights"].items():
                if "seg_layers" in name:  # the other labels are the background, less a little
                    others = tensor[[0] * (len(labels) - len(rows))] - (5 if name.endswith("bias") else 0)
                    checkpoint["network_weights"][name] = torch.cat([tensor[rows], others])
            torch.save(checkpoint, path)
    return spacing[::-1]


def total_masks(root, arguments):
    """With the last workspace after --trained, on a test scan whose spacing is scaled to make the model's 1.5 mm."""
    for workspace in arguments.trained[-1:]:
        shutil.rmtree(home := root / "total-trained", ignore_errors=True)
        spacing = trained_parts(workspace, home / "nnunet/results")
        scan = reoriented(nibabel.load(scans_of(workspace)[0][0]), "RAS")
        affine = np.diag([*(np.multiply(scan.header.get_zooms(), 2) * 1.5 / spacing), 1])
        scan = nibabel.Nifti1Image(np.asarray(scan.dataobj)[::2, ::2, ::2], affine)
        for code in arguments.orientations:
            nibabel.save(reoriented(scan, code), home / "ct.nii.gz")
            (_, theirs), (_, ours) = both_tools(home, home / "ct.nii.gz")
            scores = [dice(theirs == value, ours == value) for value in np.union1d(theirs, ours)[1:]]
            print(f"  {code}: {len(scores)} labels agree to a Dice of {min(scores):.4f} or more", flush=True)


def total_speed(root, arguments):
    """With random networks of its published size, which is that of nnU-Net's Liver plan, on a CT of eight tiles."""
    if not (home := root / "total-random").exists():
        settings = read(DATA / "nnunet-plans/Dataset003_Liver/plans-nnunet.json")["configurations"]["3d_fullres"]
        for folder in write_public(home / "nnunet/results", MODEL, settings | {"spacing": [1.5] * 3}):
            folder.rename(folder.with_name(TRAINER))
    scans = ct(root, "trunk", (512, 512, 239), (0.802, 0.802, 2), np.s_[45:467, 45:467, 60:230])
    (theirs, _), (ours, _) = both_tools(home, scans / "ct_0000.nii.gz")
    print(
        f"  TotalSegmentator {theirs.seconds:.1f} s, {theirs.peak_gb:.2f} GB; autoseg {ours.seconds:.1f} s, "
        f"{ours.peak_gb:.2f} GB: {theirs.seconds / ours.seconds:.1f} times faster"
    )
