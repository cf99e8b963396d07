"""An exported model on its validation scans: by ONNX Runtime beside torch, and its confidence beside its Dice.

python -m tests.benchmarks.shipping WORKSPACE     # with fold 0 of a default configuration of one stage
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import onnxruntime
import torch
from scipy.ndimage import gaussian_filter
from scipy.stats import spearmanr

import autoseg
from autoseg.inference.stage import Stage
from tests.helpers import dice, load


def main():
    workspace = Path(sys.argv[1])
    plan = json.loads((workspace / "plan.json").read_text())
    scores = json.loads((workspace / "models" / plan["default"] / "fold_0/validation.json").read_text())["cases"]
    scans = [nibabel.load(next(Path(plan["dataset"]).glob(f"imagesTr/{case}[._]*"))) for case in scores]
    with tempfile.TemporaryDirectory() as scratch:
        path = autoseg.export(Path(scratch, "model.zip"), workspace=workspace, folds=0, onnx=True)
        predictor = autoseg.Predictor(path, precision="fp32")
        network = zipfile.ZipFile(path).read(f"onnx/{plan['default']}/fold_0.onnx")
    results = [predictor.segment(scan) for scan in scans]
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(network, providers=["CPUExecutionProvider"])

    def forward(tiles):
        return torch.from_numpy(session.run(None, {"image": tiles.numpy()})[0])

    with mock.patch.object(Stage, "forwards", lambda *_: [forward]):
        agree = [np.mean(predictor(s).get_fdata() == r.mask.get_fdata()) for s, r in zip(scans, results, strict=True)]
    print(f"{len(scans)} scans: ONNX Runtime agrees on at least {min(agree):.4%} of a scan's voxels")
    rank = spearmanr([result.confidence for result in results], [case["mean"]["dice"] for case in scores.values()])
    print(f"Spearman's correlation of the confidence with the Dice: {rank.statistic:.2f}")
    rng, pairs = np.random.default_rng(0), []
    for number, (case, scan) in enumerate(zip(scores, scans, strict=True)):
        image, truth = scan.get_fdata(), load(next(Path(plan["dataset"]).glob(f"labelsTr/{case}.*")))
        strength = rng.uniform(0, 2)
        spoilt = [image + rng.normal(0, strength * image.std(), image.shape), gaussian_filter(image, 1.5 * strength)]
        result = predictor.segment(spoilt[number % 2], affine=scan.affine)
        pairs.append((result.confidence, np.mean([dice(result.mask == v, truth == v) for v in np.unique(truth)[1:]])))
    print(
        f"With noise or blur, at Dice {np.percentile(pairs, (0, 100), axis=0)[:, 1]}: {spearmanr(pairs).statistic:.2f}"
    )


if __name__ == "__main__":
    main()
