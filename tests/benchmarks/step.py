"""Patches a second of training and of loading, beside another checkout's, on generated scans with eight organs.

python -m tests.benchmarks.step OTHER/.venv/bin/python [--steps 15]

The other checkout makes the plan, so that both read it. This one also runs it with added skips.
The figures come from the difference between a short and a longer run, which leaves out starting and saving.
With OMP_NUM_THREADS=1 they are in processor time.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from autoseg.core.parallel import cores
from autoseg.plans.configuration import Configuration
from autoseg.trainers.cache import CachedCase
from autoseg.trainers.loading import in_processes
from autoseg.trainers.sampling import Sampler
from tests.benchmarks.harness import hardware
from tests.helpers import read, save, write

CLOCK = "process_time" if os.environ.get("OMP_NUM_THREADS") == "1" else "perf_counter"
_PLAN = """
import autoseg, sys
autoseg.plan(sys.argv[1], workspace=sys.argv[2], time="10m", device="cpu", preset=sys.argv[3])
"""
_TRAIN = f"""
import autoseg, shutil, sys, time
def seconds(name, steps):
    shutil.rmtree(f"{{workspace}}/models", ignore_errors=True)
    started = time.{CLOCK}()
    autoseg.train("all", workspace=workspace, config=name, steps=steps, device="cpu")
    return time.{CLOCK}() - started
name, steps, workspace = sys.argv[1], int(sys.argv[2]), sys.argv[3]
_, short, long = (seconds(name, count) for count in (1, 2, 2 + steps))
print((long - short) / steps)
"""
_LOAD = """
import autoseg, pathlib, time, timeit
from autoseg.trainers import cache, sampling
configuration = sampling.Configuration.model_validate_json(pathlib.Path("small.json").read_text())
cases = list(map(cache.CachedCase, pathlib.Path("small/cache").rglob("*.safetensors")))
sampler = sampling.Sampler(cases, configuration, 0)
print(min(timeit.repeat(lambda: sampler.crops(0), timer=time.process_time, number=3, repeat=3)) / 3)
"""


def run(python, script, *arguments):
    done = subprocess.run([python, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def write_scans(folder, count, shape, organs):
    places = np.moveaxis(np.indices(shape), 0, -1) / shape
    for number in range(count):
        rng, mask = np.random.default_rng(number), np.zeros(shape, np.uint8)
        for organ in range(1, organs + 1):
            mask[np.linalg.norm(places - rng.uniform(0.3, 0.7, 3), axis=-1) < rng.uniform(0.08, 0.2)] = organ
        image = (40 * mask.astype(int) + rng.normal(-100, 10, shape)).astype(np.int16)
        for part, array in (("images", image), ("labels", mask)):
            save(Path(folder, part, f"case{number}.nii"), array, np.diag([2.0, 2, 2, 1]))


def fix(configuration, patch, batch):
    """Sets a 16-32-64-128 U-Net, with elastic deformation in most patches."""
    ndim = len(patch)
    configuration |= {"patch_size": patch, "batch_size": batch, "spacing": [2] * ndim}
    configuration["network"] |= {
        "features_per_stage": [16, 32, 64, 128],
        "kernel_sizes": [[3] * ndim] * 4,
        "strides": [[1] * ndim] + [[2] * ndim] * 3,
        "blocks_per_stage": [2] * 4,
        "decoder_convs_per_stage": [1] * 3,
    }
    configuration["recipe"]["supervised_levels"] = 2
    configuration["recipe"]["augmentation"] |= {"elastic": 0.7, "elastic_sigma": 2, "elastic_grid": 12}


def training(other, steps):
    write_scans("organs", 3, (96, 96, 60), 8)
    run(other, _PLAN, "organs", "w", "auto")
    plan, sizes = read("w/plan.json"), {"3d_fullres": ([40, 40, 48], 2), "2d": ([96, 96], 8)}
    for name, size in sizes.items():
        fix(plan["configurations"][name], *size)
    write("w/plan.json", plan)
    shutil.copytree("w", "ours")  # this version adds to a workspace what an older one cannot read
    shutil.copytree("w", "added")
    for name in sizes:
        plan["configurations"][name]["network"]["skips"] = "added"
    write("added/plan.json", plan)
    sides = (other, "w"), (sys.executable, "ours"), (sys.executable, "added")
    for name, (patch, batch) in sizes.items():
        theirs, ours, added = (batch / float(run(p, _TRAIN, name, steps, w).split()[-1]) for p, w in sides)
        print(f"{name}, {batch} of {patch}: {ours:.2f} patches a second, beside {theirs:.2f} ({ours / theirs:.2f}x)")
        print(f"  with added skips: {added:.2f} ({added / theirs:.2f}x)")


def loading(other):
    """A GPU's 2D batch of small slices, under nnU-Net's augmentation."""
    write_scans("slices", 40, (36, 50, 36), 2)
    run(other, _PLAN, "slices", "small", "nnunet")
    plan = read("small/plan.json")
    plan["configurations"]["2d"]["batch_size"] = 2  # one step is taken, to fill the cache
    write("small/plan.json", plan)
    run(other, "import autoseg; autoseg.train('all', workspace='small', config='2d', steps=1, device='cpu')")
    configuration = plan["configurations"]["2d"] | {"batch_size": 366}
    Path("small.json").write_text(json.dumps(configuration))
    theirs, ours = (1000 * float(run(python, _LOAD)) for python in (other, sys.executable))
    print(f"A batch of 366 of {configuration['patch_size']}: {ours:.1f} ms of a core, beside {theirs:.1f}")
    cases = list(map(CachedCase, Path("small/cache").rglob("*.safetensors")))
    sampler = Sampler(cases, Configuration.model_validate(configuration), 0)
    for processes in (count for count in (1, 2, 4, 8) if count <= cores()):
        with in_processes(sampler, 0, processes) as stream:
            moments = [time.perf_counter() for _ in zip(range(110), stream, strict=False)]
        print(f"  in {processes} processes: {(moments[-1] - moments[9]) * 10:.1f} ms of the clock")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("other", type=os.path.abspath, help="The other checkout's python.")
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        training(options.other, options.steps)
        loading(options.other)
