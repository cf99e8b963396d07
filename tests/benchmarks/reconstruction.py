"""Real liver masks, thinned to every fourth slice and rebuilt by `mesh --save-volume`, beside repeating the slices.

python -m tests.benchmarks.reconstruction
"""

import json
import os
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from nibabel.processing import resample_from_to
from PIL import Image

from tests.benchmarks.harness import AUTOSEG, DATA, timed


def masks():
    slices = [np.asarray(Image.open(path)).T > 0 for path in sorted(DATA.glob("ct-dicom/liver-masks/*"))]
    yield "ct-dicom", np.stack(slices, -1), np.diag([0.7265625, 0.7265625, 2, 1])
    for number in (0, 56):
        image = nibabel.load(DATA / f"Task03_Liver/labelsTr/liver_{number}.nii.gz")
        yield f"liver_{number}", np.asarray(image.dataobj) > 0, image.affine


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, mask, affine in masks():
            whole = nibabel.Nifti1Image(mask[..., : mask.shape[2] // 4 * 4].astype(np.uint8), affine)
            nibabel.save(whole, "whole.nii")
            nibabel.save(thin := whole.slicer[:, :, 2::4], "thin.nii")
            usage = timed(AUTOSEG, "mesh", "-i", "thin.nii", "-o", name, "--save-volume")
            for method, image in (("rebuilt", nibabel.load(f"{name}/volumes/thin.nii.gz")), ("nearest", thin)):
                nibabel.save(resample_from_to(image, whole, order=0, mode="nearest"), "filled.nii")
                timed(AUTOSEG, "evaluate", "-p", "filled.nii", "-r", "whole.nii", "--json", "scores.json")
                mean = json.loads(Path("scores.json").read_text())["mean"]
                print(name, method, {metric: round(mean[metric], 5) for metric in ("mse", "ssim", "dice")})
            print(f"  slices of {thin.header.get_zooms()[2]:g} mm; mesh took {usage.seconds:.1f} s")


if __name__ == "__main__":
    main()
