"""`evaluate` beside DeepMind's surface-distance: their agreement on real masks, and their time on a large pair.

python -m tests.benchmarks.metrics WORKSPACE     # with fold 0 of Liver or AbdomenMR
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from tests.benchmarks.harness import AUTOSEG, DATA, hardware, timed
from tests.evaluation.test_metrics import deepminds
from tests.helpers import load, save

PEER = """
import sys, nibabel, numpy as np, surface_distance as sd
reference, prediction = (np.asarray(nibabel.load(path).dataobj) for path in sys.argv[1:])
for value in range(1, 11):
    distances = sd.compute_surface_distances(reference == value, prediction == value, (0.8, 0.8, 1))
    sd.compute_robust_hausdorff(distances, 95), sd.compute_average_surface_distance(distances)
    sd.compute_surface_dice_at_tolerance(distances, 2)
"""


def large_pair(folder):
    """Ten real organs, of three scans stacked and enlarged. The prediction is turned and shifted."""
    scans = [load(path).astype(np.uint8) for path in sorted(DATA.glob("Dataset101_AbdomenMR/labelsTr/*"))[:3]]
    small = np.concatenate([(scan > 0) * (scan + 4 * number) for number, scan in enumerate(scans)], 2)
    small[small > 10] = 0
    turned = ndimage.shift(ndimage.rotate(small, 2, order=0, reshape=False), (1, 1, 0), order=0)
    for name, mask in (("reference", small), ("prediction", turned)):
        large = mask.repeat(2, 0).repeat(2, 1)[:, :, np.arange(500) * mask.shape[2] // 500]
        yield save(folder / f"{name}.nii.gz", np.roll(large, 2 * (mask is turned), 2), np.diag([0.8, 0.8, 1, 1]))


def main():
    warnings.simplefilter("ignore")
    workspace = Path(sys.argv[1])
    plan = json.loads((workspace / "plan.json").read_text())
    masks, labels = workspace / "models" / plan["default"] / "fold_0/validation", Path(plan["dataset"], "labelsTr")
    with tempfile.TemporaryDirectory() as scratch:
        timed(AUTOSEG, "evaluate", "-p", masks, "-r", labels, "--json", scores := Path(scratch, "scores.json"))
        differences = []
        for case, own in json.loads(scores.read_text())["cases"].items():
            reference, prediction = (load(folder / f"{case}.nii.gz") for folder in (labels, masks))
            spacing = nibabel.load(labels / f"{case}.nii.gz").header.get_zooms()
            for value, ours in own["labels"].items():
                if ours["dice"]:
                    theirs = deepminds(reference == int(value), prediction == int(value), np.array(spacing, float))
                    differences.append([abs(ours[metric] / theirs[metric] - 1) for metric in theirs])
        print(f"{len(differences)} masks: HD95, ASSD and NSD differ by at most {np.max(differences, axis=0)} of theirs")
        reference, prediction = large_pair(Path(scratch))
        print(hardware(), load(reference).shape)
        print("autoseg evaluate:", timed(AUTOSEG, "evaluate", "-p", prediction, "-r", reference))
        print("surface-distance:", timed(sys.executable, "-c", PEER, reference, prediction))


if __name__ == "__main__":
    main()
