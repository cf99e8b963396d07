"""nnU-Net's Liver plan, on scans of full size."""

import json
import time

import numpy as np
import torch

from autoseg.images.frame import frame_for, mask_out
from autoseg.images.logit_stream import LogitStream
from autoseg.images.preprocessing import preprocess
from autoseg.io.formats import read_scan
from autoseg.nnunet.plans import read_plans
from autoseg.plans.tiles import lay_tiles
from tests.benchmarks.harness import AUTOSEG, PEER, peer_environment, timed
from tests.benchmarks.speed.inputs import ct, liver_model, upsampled, whole_ct
from tests.helpers import load
from tests.nnunet_models import in_peer


def resampling(root, arguments):
    folder, path = liver_model(root), whole_ct(root) / "ct_0000.nii.gz"
    model, scan = read_plans(folder, "3d_fullres", ()), read_scan([path])
    started = time.perf_counter()
    image, frame = preprocess(scan, model.preparation, model.configuration)
    ours = [time.perf_counter() - started]
    image, labels = image[0, ::7].clone().numpy(), upsampled("labelsTr", frame.shape[::-1]).T.copy()
    np.save(root / "labels.npy", labels)
    logits = torch.stack([torch.from_numpy(labels == value) for value in range(3)]).float().mul_(10)
    started = time.perf_counter()
    mask = mask_out([(LogitStream.of(logits), frame)], model.labels.mask_values, regions=False)
    ours.append(time.perf_counter() - started)
    del logits
    theirs = json.loads(in_peer("resample", folder, path, root, env=peer_environment(root)))
    for title, own, other in zip(("in", "out"), ours, theirs, strict=True):
        print(f"  {title}: nnU-Net {other:.1f} s, autoseg {own:.2f} s, {other / own:.0f} times faster")
    error = np.abs(np.load(root / "image.npy") - image).max() * model.preparation.channels[0].ct.std
    print(
        f"  {frame.shape} voxels within {error:.4f} HU; masks agree {np.mean(np.load(root / 'mask.npy') == mask):.4%}"
    )


def liver(root, arguments):
    folder, whole = liver_model(root), whole_ct(root)
    part = ct(root, "part", (512, 512, 239), (0.802, 0.802, 2), np.s_[100:400, 100:400, 110:206])
    model = read_plans(folder, "3d_fullres", ())

    def tiles(scans):
        frame = frame_for(read_scan([scans / "ct_0000.nii.gz"]), model.preparation, model.configuration)
        return len(lay_tiles(frame.shape, model.configuration.patch_size, 0.5))

    def ours(scans, name, *options):
        return timed(AUTOSEG, "predict", "-m", folder, "-i", scans, "-o", root / name, "--overwrite", *options)

    command = "-m", folder, "-i", part, "-o", root / "theirs", "-f", 0, "-device", "cpu", "-npp", 1, "-nps", 1
    theirs = timed(PEER / "nnUNetv2_predict_from_modelfolder", *command, "--disable_tta", env=peer_environment(root))
    print(f"  nnU-Net, {tiles(part)} tiles: {theirs.seconds:.1f} s, {theirs.peak_gb:.2f} GB", flush=True)
    for precision in ("auto", "bf16", "fp32"):
        usage = ours(part, precision, "--no-tta", "--precision", precision)
        same = np.mean(load(root / "theirs/ct.nii.gz") == load(root / precision / "ct.nii.gz"))
        print(
            f"  autoseg, {precision}: {usage.seconds:.1f} s, {usage.peak_gb:.2f} GB, "
            f"{theirs.seconds / usage.seconds:.1f} times faster; {same:.3%} of the voxels agree",
            flush=True,
        )
    usage, estimate = ours(whole, "fast", "--fast"), theirs.seconds * tiles(whole) / tiles(part)
    print(
        f"  autoseg --fast on the whole CT: {usage.seconds:.1f} s, {usage.peak_gb:.2f} GB. At the pace above, "
        f"nnU-Net's {tiles(whole)} tiles would take {estimate:.0f} s: {estimate / usage.seconds:.0f} times as long"
    )
