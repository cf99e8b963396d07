"""Processor time at one size and at ten times that: of `select` by labels, `plan` by components, `predict` by area.

python -m tests.benchmarks.growth
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import autoseg
from autoseg.images import resampling
from autoseg.plans.interpolation import Method
from tests.helpers import save, write

RNG = np.random.default_rng(0)


def seconds(work):
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.process_time() - started


def dataset(root, mask, cases):
    for number in range(cases):
        save(root / f"images/{number}.nii", (mask + RNG.normal(0, 0.2, mask.shape)).astype(np.float32))
        save(root / f"labels/{number}.nii", mask)
    return root


def selecting(count):
    """Every label is a declared organ, and has a false speck in every validation mask, so that all rules are tried."""
    mask, specks = np.zeros((2, 50, 50, 50), np.uint8)
    for value, place in zip(range(1, count + 1), np.ndindex(5, 5, 5), strict=False):
        mask[tuple(slice(10 * at, 10 * at + 6) for at in place)] = value
        specks[tuple(10 * at + 8 for at in place)] = value
    root, names = dataset(Path(f"labels{count}"), mask, 10), {f"organ {value}": value for value in range(1, count + 1)}
    write(root / "dataset.json", {"labels": names, "single_organs": list(names)})
    space = Path(f"w{count}")
    seconds(lambda: autoseg.plan(root, workspace=space, time="2m"))
    seconds(lambda: autoseg.train(0, workspace=space, steps=1))
    for path in space.glob("models/*/fold_0/validation/*"):
        save(path, mask + specks)
    return seconds(lambda: autoseg.select(workspace=space))


def planning(count):
    mask = np.zeros((80, 80, 80), np.uint8)
    mask[::2, ::2, ::2] = (np.arange(40**3) < count).reshape(40, 40, 40)
    root = dataset(Path(f"components{count}"), mask, 3)
    return seconds(lambda: autoseg.plan(root, workspace=f"p{count}", time="2m"))


def predicting(width):
    """A long strip, as the cost of a dense resampling matrix is the square of one side."""
    if not Path("strip").exists():
        for number in range(3):
            for folder, array in (("images", RNG.integers(255, size=(64, 64))), ("labels", np.tri(64))):
                Path("pictures", folder).mkdir(parents=True, exist_ok=True)
                Image.fromarray(array.astype(np.uint8)).save(f"pictures/{folder}/{number}.png")
        seconds(lambda: autoseg.plan("pictures", workspace="strip", time="30s"))
        seconds(lambda: autoseg.train("all", workspace="strip", steps=1))
    Image.fromarray(RNG.integers(255, size=(64, width), dtype=np.uint8)).save(f"{width}.png")
    return seconds(lambda: autoseg.predict(f"{width}.png", "masks", workspace="strip", tta=False))


def resampling_a_strip(width):
    image = resampling.empty((1, 256, width)).normal_()
    new = 1, 200, width * 3 // 4
    return seconds(lambda: resampling.resample_image(image.__getitem__, image.shape, new, Method(kernel="cubic"), None))


if __name__ == "__main__":
    jobs = {
        "select, labels": (selecting, 12),
        "plan, components": (planning, 5_000),
        "predict, a picture's width": (predicting, 2_000),
        "resampling, a picture's width": (resampling_a_strip, 2_000),
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for title, (job, size) in jobs.items():
            job(size - 1)  # so that nothing is imported or measured for the first time
            small, large = job(size), job(10 * size)
            print(f"{title}: {small:.3f} s at {size:,}, {large:.3f} s at {10 * size:,}: {large / small:.1f} times")
