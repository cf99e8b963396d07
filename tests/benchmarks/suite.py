"""Plans, trains and scores any sets, budgets and seeds, and prints each mean Dice beside a stored baseline.

    python -m tests.benchmarks.suite SETS btcv lits --time 5m --seeds 0 1     # on the test cases, to report
    python -m tests.benchmarks.suite SETS btcv --fold 0 --processor-time      # on a validation fold, to choose

SETS holds a folder a set, with train/, groups.csv and test/{images,labels}. Hippocampus and AbdomenMR have no test
cases, and are scored on fold 0.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from autoseg.core.units import parse_duration
from tests.benchmarks import anatomy
from tests.benchmarks.harness import DATA

BASELINE = Path(__file__).with_name("suite-baseline.json")
WITHOUT_TEST_CASES = {"hippocampus": DATA / "Task04_Hippocampus", "abdomen": DATA / "Dataset101_AbdomenMR"}
# With one thread, and its own processor time for a clock, a run keeps its budget whatever else the machine does.
BY_PROCESSOR_TIME = "import time; time.monotonic = time.perf_counter = time.process_time; "


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, metavar="SETS")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--time", default="5m")
    parser.add_argument("--seeds", nargs="+", default=["0"])
    parser.add_argument("--fold", default="all", help="all: train on every case, and score the test cases")
    parser.add_argument("--config", help="in place of the plan's default")
    parser.add_argument("--network", help="in place of the U-Net")
    parser.add_argument("--gflops", type=float, help="scale the time to the work that a device this fast would do")
    parser.add_argument("--processor-time", action="store_true", help="count one core's time, to run beside other work")
    parser.add_argument("--python", default=sys.executable, help="that of another installed autoseg")
    parser.add_argument("--store", action="store_true", help="make these scores the baseline")
    parser.add_argument("--keep", type=Path, help="a folder for the workspaces and masks")
    return parser.parse_args()


def read(path):
    return json.loads(path.read_text())


def score(options, name, seed, folder):
    """Returns the configuration that was trained, its steps, and its scores as `evaluate` writes them."""
    program = (BY_PROCESSOR_TIME if options.processor_time else "") + "from autoseg.cli import main; main()"
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if options.processor_time else {})
    folder.mkdir(parents=True, exist_ok=True)

    def autoseg(*words):
        command = [options.python, "-c", program, *map(str, words), "-w", "workspace"]
        result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{words} failed:\n{result.stderr}")

    root, seconds = options.root.resolve() / name, parse_duration(options.time)
    dataset = (
        [WITHOUT_TEST_CASES[name]] if name in WITHOUT_TEST_CASES else [root / "train", "--groups", root / "groups.csv"]
    )
    dataset += ["--network", options.network] if options.network else []
    autoseg("plan", *dataset, "--time", f"{seconds}s")
    if options.gflops:
        seconds *= options.gflops / read(folder / "workspace/plan.json")["budget"]["device"]["gflops"]
        autoseg("plan", *dataset, "--time", f"{round(seconds)}s")
    config = options.config or read(folder / "workspace/plan.json")["default"]
    fold = "0" if name in WITHOUT_TEST_CASES and options.fold == "all" else options.fold
    autoseg("train", "--fold", fold, "--config", config, "--seed", seed)
    run = folder / "workspace/models" / config / f"fold_{fold}"
    if fold == "all":
        autoseg("predict", "--config", config, "-i", root / "test/images", "-o", "masks")
        autoseg("evaluate", "-p", "masks", "-r", root / "test/labels", "--json", "scores.json")
        for line in anatomy.check(name, root / "test", folder, lambda *words: autoseg(*words, "--config", config)):
            print(f"  {name}, seed {seed}: {line}", file=sys.stderr)
    return (
        config,
        read(run / "outcome.json"),
        read(folder / "scores.json" if fold == "all" else run / "validation.json"),
    )


def main():
    options, baseline, gains = parse(), read(BASELINE), []
    budget = options.time + (f" at {options.gflops:g} GFLOP/s" if options.gflops else "")
    budget += " of one core" if options.processor_time else ""
    print("| set | configuration | seconds | cases | mean Dice | baseline | by label |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.keep or Path(scratch)).resolve()
        for name in options.names:
            runs = [score(options, name, seed, root / f"{name}-{seed}") for seed in options.seeds]
            (config, outcome, first), key = runs[0], f"{name}, fold {options.fold}, {budget}"
            dice = fmean(scores["mean"]["dice"] for *_, scores in runs)
            labels = ", ".join(
                f"{label} {fmean(scores['labels'][value]['dice'] or 0 for *_, scores in runs):.3f}"
                for value, label in first["names"].items()
            )
            if options.network:
                labels += "".join(f"; {m} {fmean(s['mean'][m] for *_, s in runs):.5f}" for m in ("mse", "ssim"))
            gains += [dice - baseline[key]] if key in baseline else []
            cells = name, config, outcome["seconds"], len(first["cases"]), f"{dice:.3f}", baseline.get(key, "-"), labels
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            if options.store:
                BASELINE.write_text(json.dumps(read(BASELINE) | {key: round(dice, 3)}, indent=2, sort_keys=True) + "\n")
    if gains:
        print(f"\nMean gain over the baseline, on {len(gains)} of {len(options.names)} sets: {fmean(gains):+.3f}")


if __name__ == "__main__":
    main()
