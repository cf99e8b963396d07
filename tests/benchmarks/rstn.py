"""`rstn` on btcv's pancreas: the Dice of its first round and of its last, on the test cases.

python -m tests.benchmarks.rstn SETS/btcv WORKSPACE --time 19m --seed 0

The time is one core's processor time, so each core can run a seed.
"""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from autoseg.datasets.inputs import find_scans
from autoseg.datasets.scans import load_scan
from autoseg.inference.predictor import mask_of
from autoseg.workflows.models import ModelRequest
from tests.benchmarks.suite import BY_PROCESSOR_TIME
from tests.helpers import dice, load


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--time", default="19m")
    parser.add_argument("--seed", default="0")
    options = parser.parse_args()
    program = sys.executable, "-c", f"{BY_PROCESSOR_TIME}from autoseg.cli import main; main()"
    for words in (
        ("plan", options.root / "train", "--time", options.time),
        ("train", "--fold", "all", "--config", "rstn", "--label", "pancreas", "--seed", options.seed),
    ):
        command = [*program, *words, "-w", options.workspace]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True)
    pipeline, rows = ModelRequest(options.workspace, None, "rstn").load(), []
    channels, (value,) = pipeline.model.preparation.channel_names, pipeline.model.learnt.values
    for scan in find_scans(options.root / "test/images", channels, None, pictures=False).scans:
        (last,) = pipeline.start(volume := load_scan(scan, channels))
        truth = load(options.root / "test/labels" / scan.path.name) == value
        masks = (volume.grid.to_file(mask_of([p])) for p in (replace(last, logits=last.first_logits), last))
        rows.append([*(dice(mask == value, truth) for mask in masks), last.rounds])
    first, final, rounds = np.mean(rows, axis=0)
    print(f"seed {options.seed}, {len(rows)} cases: first {first:.3f}, last {final:.3f}, after {rounds:.1f} rounds")


if __name__ == "__main__":
    main()
