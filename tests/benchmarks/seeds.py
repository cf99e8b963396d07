"""Trains one plan with several seeds, and counts how often `compare` finds a difference between two of them.

    python -m tests.benchmarks.seeds ../shared/data/Task04_Hippocampus --seeds 5 --steps 400

It trains fold 0. It also gives the share of the training's processor time that the validation Dice along the run took,
and with one seed only that.
"""

import argparse
import contextlib
import io
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import autoseg
from autoseg.trainers import fold
from autoseg.trainers.patch_validation import PatchValidator


def counting(function, seconds):
    def counted(*arguments):
        started = time.process_time()
        result = function(*arguments)
        seconds.append(time.process_time() - started)
        return result

    return counted


def train_seeds(options):
    """Returns the workspaces. They share no cache, so that each pays for its own preprocessing."""
    preparing, scoring = [], []
    fold._patch_validator = counting(fold._patch_validator, preparing)
    PatchValidator.dice = counting(PatchValidator.dice, scoring)
    autoseg.plan(options.dataset, workspace="planned", time=options.time, groups=options.groups)
    for seed in range(options.seeds):
        preparing.clear(), scoring.clear()
        workspace, started = shutil.copytree("planned", f"seed{seed}"), time.process_time()
        dice = autoseg.train(0, workspace=workspace, steps=options.steps, seed=seed)["0"].dice
        total = time.process_time() - started
        yield (
            workspace,
            (
                f"seed {seed}: Dice {dice:.4f} in {total:.0f} s. The curve's {len(scoring)} points took "
                f"{sum(scoring) / total:.1%} of that, and preparing its cases {sum(preparing) / total:.1%}."
            ),
        )


def main(options):
    with contextlib.redirect_stdout(io.StringIO()):
        lines = dict(train_seeds(options))
        comparisons = autoseg.compare(*lines) if options.seeds > 1 else []
    print(*lines.values(), sep="\n")
    for pair in comparisons:
        labels = ", ".join(f"{name} {row.p:.3f}" for name, row in pair.labels.items())
        print(f"{pair.b} - {pair.a}: {pair.mean.difference:+.4f}, p {pair.mean.p:.3f}; {labels}")
    if comparisons:
        means = sum(pair.mean.p < 0.05 for pair in comparisons)
        labels = sum(any(row.p < 0.05 for row in pair.labels.values()) for pair in comparisons)
        sizes = [abs(pair.mean.difference) for pair in comparisons]
        print(
            f"Of {len(comparisons)} pairs on {comparisons[0].mean.patients} patients, p is under 0.05 for the mean in "
            f"{means}, and for a label in {labels}. They differ by {statistics.median(sizes):.4f} in the median, and "
            f"by {max(sizes):.4f} at most."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=lambda path: Path(path).resolve())
    parser.add_argument("--groups", type=lambda path: Path(path).resolve())
    parser.add_argument("--time", default="1m", help="to plan for")
    parser.add_argument("--steps", type=int, help="to train for, in place of that time")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="an empty folder for the workspaces")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(arguments.keep or folder):
        main(arguments)
