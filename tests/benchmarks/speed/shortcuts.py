"""What coarse to fine and int8 cost and save, with the trained workspaces after --trained and their test scans."""

import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import nibabel
import numpy as np
import torch
from scipy import ndimage

import autoseg
from autoseg.core.volume import bounding_box
from autoseg.inference import window
from autoseg.runtime import engines
from tests.benchmarks.harness import AUTOSEG, PEER, peer_environment, timed
from tests.helpers import dice, load, read


def scans_of(workspace):
    """Returns the test scans that lie beside the workspace's dataset, with their labels."""
    test = Path(read(workspace / "plan.json")["dataset"]).parent / "test"
    return list(zip(*(sorted((test / kind).glob("*.nii.gz")) for kind in ("images", "labels")), strict=True))


def exported(workspace, folder):
    """Returns the workspace's finest trained U-Net of one stage as a folder of nnU-Net."""
    config = "3d_fullres" if (workspace / "models/3d_fullres").exists() else "3d_lowres"
    return autoseg.export(folder, workspace=workspace, config=config, folds="0", nnunet=True)


def with_mirroring(workspace, root):
    """Returns the workspace's model as a folder of nnU-Net that predicts with all eight mirrorings."""
    if not (folder := root / f"exported-{workspace.name}").exists():
        exported(workspace, folder)
        checkpoint = torch.load(path := folder / "fold_0/checkpoint_final.pth")
        torch.save(checkpoint | {"inference_allowed_mirroring_axes": (0, 1, 2)}, path)
    return folder


def forced_int8():
    """Runs int8 on small tiles too, which stand in for nnU-Net's. It needs VNNI."""
    assert engines.int8_pays(torch.float32), "this processor cannot run int8"
    stack = ExitStack()
    stack.enter_context(patch.object(engines, "_SLAB_VALUES", 0))
    return stack


def found_components(truth, mask, voxel_ml):
    """Returns, for each true connected component over 0.1 ml, whether the mask has its label in it."""
    found = []
    for value, box in enumerate(ndimage.find_objects(truth), 1):
        if box:
            components = ndimage.label(truth[box] == value, np.ones((3, 3, 3)))[0]
            sizes = np.bincount(components.ravel())
            hits = np.bincount(components[mask[box] == value], minlength=len(sizes))
            found += (hits > 0)[1:][sizes[1:] * voxel_ml > 0.1].tolist()
    return np.array(found, bool)


def shortcuts(root, arguments):
    for workspace in arguments.trained:
        results, cases = {}, scans_of(workspace)
        model = {"workspace": workspace, "config": arguments.config}
        model = {"model": with_mirroring(workspace, root)} if arguments.mirrored else model
        for way, options in {"exact": {"exact": True}, "default": {}, "int8": {}}.items():
            scores, found, passes, seconds = [], [], [], 0
            cut = window._Sweep._cut
            counting = patch.object(window._Sweep, "_cut", lambda s, b, n=passes, f=cut: n.append(len(b)) or f(s, b))
            with forced_int8() if way == "int8" else ExitStack(), counting:
                predictor = autoseg.Predictor(**model, **options)
                for image, label in cases:
                    scan, truth = nibabel.load(image), load(label).astype(np.uint8)
                    kept = bounding_box(truth)[2] if arguments.mirrored else slice(None)
                    scan, truth = nibabel.Nifti1Image(scan.dataobj[..., kept], scan.affine), truth[..., kept]
                    seconds -= time.process_time()
                    mask = np.asarray(predictor(scan).dataobj)
                    seconds += time.process_time()
                    values = [values[0] for values in predictor.labels.values()]
                    scores.append([dice(mask == v, truth == v) if (truth == v).any() else np.nan for v in values])
                    found += found_components(truth, mask, np.prod(scan.header.get_zooms()) / 1000).tolist()
            results[way] = means, found = np.nanmean(scores, 0), np.array(found)
            change, lost = means - results["exact"][0], results["exact"][1] & ~found
            print(
                f"  {workspace.name}, {len(cases)} scans, {way}: {sum(passes)} passes, {seconds:.1f} s of a processor; "
                f"Dice {means.mean():.4f}, labels move by {change.min():+.4f} to {change.max():+.4f}; "
                f"{found.sum()} of {len(found)} true components found, {lost.sum()} lost",
                flush=True,
            )


def released(root, arguments):
    """Beside another installation of autoseg, which must be able to open the workspaces."""
    for workspace in arguments.trained if arguments.old else ():
        scans = scans_of(workspace)[0][0].parent
        old, new = (
            timed(
                program, "predict", "-w", workspace, "-i", scans, "-o", root / f"{name}-{workspace.name}", "--overwrite"
            )
            for name, program in (("old", arguments.old), ("new", AUTOSEG))
        )
        print(
            f"  {workspace.name}: {old.seconds:.1f} s before, {new.seconds:.1f} s now: {old.seconds / new.seconds:.2f}"
        )


def mirrored(root, arguments):
    """The first workspace's model on its longest test scan, by both tools at their defaults, with all mirrorings."""
    for workspace in arguments.trained[:1]:
        folder, scans = with_mirroring(workspace, root), root / "longest"
        if not scans.exists():
            scans.mkdir()
            longest = max((image for image, _ in scans_of(workspace)), key=lambda image: nibabel.load(image).shape[2])
            (scans / "ct_0000.nii.gz").write_bytes(longest.read_bytes())
        command = "-m", folder, "-i", scans, "-o", root / "nnunet", "-f", 0, "-device", "cpu", "-npp", 1, "-nps", 1
        theirs = timed(PEER / "nnUNetv2_predict_from_modelfolder", *command, env=peer_environment(root))
        print(f"  nnU-Net: {theirs.seconds:.1f} s, {theirs.peak_gb:.2f} GB", flush=True)
        for options in ([], ["--precision", "fp32"]):
            usage = timed(AUTOSEG, "predict", "-m", folder, "-i", scans, "-o", root / "ours", "--overwrite", *options)
            same = np.mean(load(root / "nnunet/ct.nii.gz") == load(root / "ours/ct.nii.gz"))
            print(
                f"  autoseg {' '.join(options)}: {usage.seconds:.1f} s, {usage.peak_gb:.2f} GB, "
                f"{theirs.seconds / usage.seconds:.1f} times faster; {same:.4%} of the voxels agree",
                flush=True,
            )
