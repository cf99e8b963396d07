"""`cells train` on all of Herlev: two classes and seven, with slides kept together and in random folds.

.venv-cells/bin/python -m tests.benchmarks.cells HERLEV [--backbone vgg16] [--keep FOLDER]
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import fmean

import autoseg
from autoseg.cells.images import slide_of
from autoseg.evaluation.intervals import interval
from tests.benchmarks.herlev import halves


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("herlev", type=Path)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--keep", type=Path, help="a folder for the workspace")
    arguments = parser.parse_args()
    tuning, others = halves(arguments.herlev)
    slides = {path.stem: slide_of(path) for path in tuning + others}
    with tempfile.TemporaryDirectory() as scratch:
        alone = Path(scratch, "alone.csv")
        alone.write_text("".join(f"{name},{name}\n" for name in slides))
        for binary in (True, False):
            for groups in (None, alone):
                started, options = time.process_time(), {"backbone": arguments.backbone, "binary": binary}
                scores = autoseg.train_cells(
                    arguments.herlev, workspace=arguments.keep or scratch, groups=groups, **options
                )
                print(f"{len(scores['classes'])} classes, {'random folds' if groups else 'slides together'}:")
                print(f"  {time.process_time() - started:.0f} s of processor time; the first run computes the features")
                describe(scores, slides, others)


def describe(scores, slides, others):
    classes = list(scores["classes"])
    right = {
        name: float(image["probabilities"][classes.index(image["class"])] == max(image["probabilities"]))
        for name, image in scores["images"].items()
    }
    print("  accuracy {:.3f} of {}, {:.3f} to {:.3f}".format(scores["accuracy"], len(right), *interval(right, slides)))
    print(f"  on the {len(others)} that played no part in tuning: {fmean(right[path.stem] for path in others):.3f}")
    measures = scores["classes"].get("abnormal", scores["mean"])
    print("  " + ", ".join(f"{name} {measures[name]:.3f}" for name in scores["mean"]), scores["confusion"], flush=True)


if __name__ == "__main__":
    main()
