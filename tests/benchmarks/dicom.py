"""A real CT series: its mask beside that of its NIfTI copy, its SEG and RTSTRUCT read back, and the liver's Dice.

python -m tests.benchmarks.dicom WORKSPACE     # Liver's
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
from PIL import Image

from tests.benchmarks.harness import AUTOSEG, DATA, timed
from tests.dicom_files import read_rtstruct, read_seg
from tests.helpers import dice, load


def main():
    workspace, series = Path(sys.argv[1]).resolve(), DATA / "ct-dicom/series"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sitk.WriteImage(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series))), "copy.nii")
        for source, target, *options in (
            ("copy.nii", "of-copy.nii"),
            (series, "mask.nii"),
            (series, "seg.dcm", "--format", "dicom-seg"),
            (series, "rtstruct.dcm", "--format", "rtstruct"),
        ):
            usage = timed(AUTOSEG, "predict", "-w", workspace, "-i", source, "-o", target, *options)
            print(f"{target}: {usage.seconds:.1f} s")
        mask, affine = load("mask.nii"), nibabel.load("mask.nii").affine
        print(f"voxels that differ from the NIfTI copy's mask: {np.sum(mask != load('of-copy.nii'))}")
        for path, reader in (("seg.dcm", read_seg), ("rtstruct.dcm", read_rtstruct)):
            found = reader(path, mask.shape, affine)
            scores = {name: float(dice(inside, mask == n)) for n, (name, inside) in enumerate(found.items(), 1)}
            report = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr.splitlines()
            print(f"{path}: Dice {scores}; dciodvfy's errors: {[line for line in report if line.startswith('Error')]}")
        # The pictures are numbered from the head down, and ITK stacks the slices from the feet up.
        truth = np.stack(
            [np.asarray(Image.open(p)).T > 0 for p in sorted(DATA.glob("ct-dicom/liver-masks/*"))[::-1]], -1
        )
        print(f"liver with tumour against the series' own masks: Dice {dice(mask > 0, truth):.4f}")


if __name__ == "__main__":
    main()
