"""The tiles and recall of 3d_candidate on whole CTs of full size, made by upsampling Liver's two whole scans.

python -m tests.benchmarks.whole_ct WORKSPACE     # of Liver, with 3d_candidate trained
"""

import argparse
import json
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch.nn import functional

from autoseg.inference.loading import load_predictor
from autoseg.io.formats import read_mask, read_scan
from autoseg.runtime.devices import Runtime
from autoseg.storage.workspace import Workspace
from autoseg.trainers.handovers.roi import held_by_region
from tests.benchmarks.harness import AUTOSEG, DATA, hardware, timed

SHAPE = (512, 512, 480)


def upsampled(source, target, mode):
    image = nibabel.load(source)
    data = functional.interpolate(torch.tensor(image.get_fdata(dtype=np.float32))[None, None], SHAPE, mode=mode)
    step = np.divide(image.shape, SHAPE)
    affine = image.affine @ nibabel.affines.from_matvec(np.diag(step), (step - 1) / 2)
    nibabel.save(nibabel.Nifti1Image(data[0, 0].round().short().numpy(), affine), target)
    return target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--fold", default="0")
    parser.add_argument("--time", nargs="*", default=["3d_candidate"], help="configurations whose `predict` is timed")
    arguments = parser.parse_args()
    print(hardware())
    space = Workspace(arguments.workspace)
    predictor = load_predictor([space.run("3d_candidate", arguments.fold)], Runtime("cpu", "fp32", channels_last=True))
    validated = json.loads(space.splits_file.read_text())[int(arguments.fold)]["val"]
    for case in ("liver_0", "liver_56"):
        with tempfile.TemporaryDirectory() as folder:
            scan, labels = (
                upsampled(DATA / "Task03_Liver" / kind / f"{case}.nii.gz", Path(folder, f"{kind}.nii"), mode)
                for kind, mode in (("imagesTr", "trilinear"), ("labelsTr", "nearest-exact"))
            )
            prediction, reference = predictor(read_scan([scan])), read_mask(labels).data[0]
            search = prediction.search
            recalls = [held_by_region(prediction, mask) / mask.sum() for mask in (reference > 0, reference == 2)]
            print(
                f"{case} ({'not trained on' if case in validated else 'trained on'}): {search.tiles} of "
                f"{search.sweep_tiles} tiles, {search.tiles / search.sweep_tiles:.1%}; recall {recalls[0]:.3%}, "
                f"of the tumour {recalls[1]:.3%}"
            )
            for name in arguments.time:
                options = "--config", name, "--folds", arguments.fold
                usage = timed(AUTOSEG, "predict", "-w", space.root, "-i", scan, "-o", Path(folder, name), *options)
                print(f"  predict --config {name}: {usage.seconds:.1f} s, {usage.peak_gb:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
