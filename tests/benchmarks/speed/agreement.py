"""Models that nnU-Net trains here on phantoms, run by both tools on new ones."""

import itertools
import json
from unittest.mock import patch

import nibabel
import numpy as np
from scipy import ndimage

import autoseg
from autoseg.datasets.phantoms import LABELS, draw_phantom
from tests.benchmarks.harness import AUTOSEG, peer_environment, timed
from tests.helpers import dice, load, save
from tests.nnunet_models import configuration, in_peer

SMALL = {
    "2d": ((2.0, 2.0), (48, 48), 6),
    "3d_lowres": ((4.0, 3.5, 3.5), (24, 32, 32), 2),
    "3d_fullres": ((3.0, 2.0, 2.0), (24, 40, 40), 2),
}
KINDS = {"isotropic": (1.5, 1.5, 1.5), "thick": (1.2, 1.2, 6.0), "reoriented": (1.7, 1.7, 2.5)}


def write_cases(root):
    raw = root / "raw/Dataset001_Phantoms"
    for number in range(8):
        image, labels, affine = draw_phantom(np.random.default_rng(number))
        save(raw / f"imagesTr/case{number}_0000.nii.gz", image, affine)
        save(raw / f"labelsTr/case{number}.nii.gz", labels, affine)
    description = {"channel_names": {"0": "CT"}, "labels": LABELS, "numTraining": 8, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(description))
    for number, (kind, spacing) in enumerate(KINDS.items(), 100):
        *arrays, affine = draw_phantom(np.random.default_rng(number))
        for array, order, path in zip(arrays, (1, 0), (f"new/{kind}_0000", f"truth/{kind}"), strict=True):
            scan = nibabel.Nifti1Image(
                ndimage.zoom(array, affine.diagonal()[:3] / spacing, order=order), np.diag([*spacing, 1])
            )
            scan = scan.as_reoriented([[1, -1], [0, 1], [2, -1]]) if kind == "reoriented" else scan
            save(root / f"{path}.nii.gz", np.asarray(scan.dataobj), scan.affine)


def agreement(root, arguments):
    environment = peer_environment(root) | {"nnUNet_n_proc_DA": "1", "nnUNet_def_n_proc": "2", "nnUNet_compile": "f"}
    models = root / "results/Dataset001_Phantoms"
    folders = {name: models / f"nnUNetTrainer__nnUNetPlans__{name}" for name in (*SMALL, "3d_cascade_fullres")}
    if not (root / "nnunet-3d_cascade_fullres").exists():
        write_cases(root)
        changes = {
            name: configuration(spacing, sides, features=(8, 16, 32), batch_size=batch)
            for name, (spacing, sides, batch) in SMALL.items()
        }
        in_peer("train", json.dumps(changes), env=environment)
        coarse = {"3d_cascade_fullres": root / "nnunet-3d_lowres"}
        jobs = [[folder, root / "new", root / f"nnunet-{name}", coarse.get(name)] for name, folder in folders.items()]
        in_peer("predict", json.dumps(jobs, default=str), env=environment)
    for name, folder in folders.items():
        for precision in ("fp32", "auto"):
            options = (
                "-o",
                root / f"{precision}-{name}",
                "--precision",
                precision,
                "--overwrite",
                "--orientation=stored",
            )
            timed(AUTOSEG, "predict", "-m", folder, "-i", root / "new", *options)
            # These networks are too small to be run slab by slab, as those of full size are.
            with patch("autoseg.runtime.engines._SLAB_VALUES", 0), patch("autoseg.runtime.slabs._SLAB_BYTES", 2**18):
                autoseg.predict(
                    root / "new",
                    root / f"slabs-{precision}-{name}",
                    model=folder,
                    precision=precision,
                    overwrite=True,
                    orientation="stored",
                )
        for kind, way in itertools.product(KINDS, ("", "slabs-")):
            places = "truth", f"nnunet-{name}", f"{way}fp32-{name}", f"{way}auto-{name}"
            truth, theirs, single, default = (load(root / place / f"{kind}.nii.gz") for place in places)
            scores = [np.mean([dice(mask == value, truth == value) for value in (1, 2)]) for mask in (theirs, default)]
            print(
                f"  {way}{name}, {kind}: {np.mean(single == theirs):.4%} of the voxels agree in fp32; nnU-Net's "
                f"Dice is {scores[0]:.4f}, and default precision moves it by {scores[1] - scores[0]:+.4f}",
                flush=True,
            )
