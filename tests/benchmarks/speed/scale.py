"""What fewer tiles cost, and how memory grows with the scan and with the dataset."""

import shutil
from pathlib import Path

import numpy as np

from autoseg.datasets.layouts import open_dataset
from tests.benchmarks.harness import AUTOSEG, timed
from tests.benchmarks.speed.inputs import ct, liver_model
from tests.helpers import balls, read, save


def fast(root, arguments):
    for number, workspace in enumerate(filter(None, (arguments.liver, *arguments.also))):
        plan, validated = read(workspace / "plan.json"), read(workspace / "splits.json")[0]["val"]
        (scans := root / f"validated{number}").mkdir(exist_ok=True)
        for case in open_dataset(Path(plan["dataset"])).cases:
            if case.name in validated:
                shutil.copyfile(case.scan.files[0], scans / case.scan.files[0].name)
                references = case.label.parent
        print(f"  {plan['name']}, {plan['default']}, fold 0")
        for options in (["--precision", "fp32"], [], ["--fast"]):
            masks = root / f"masks{number}"
            command = (
                "-w",
                workspace,
                "--config",
                plan["default"],
                "--folds",
                0,
                "-i",
                scans,
                "-o",
                masks,
                "--overwrite",
            )
            usage = timed(AUTOSEG, "predict", *command, *options)
            timed(AUTOSEG, "evaluate", "-p", masks, "-r", references, "--json", root / "scores.json")
            scores = read(root / "scores.json")
            labels = ", ".join(f"{scores['names'][value]} {own['dice']:.4f}" for value, own in scores["labels"].items())
            print(
                f"    {' '.join(options) or 'default'}: {usage.seconds:.1f} s; {scores['mean']['dice']:.4f}; {labels}",
                flush=True,
            )


def memory(root, arguments):
    boxes = {"tenth": np.s_[:, :, 700:818], "full": ...}
    scans = {name: ct(root, name, (512, 512, 1177), (0.8, 0.8, 0.5), box) for name, box in boxes.items()}
    models = {"100 labels at 1.5 mm": ("-m", liver_model(root, 100, 1.5), "--no-tta")}
    if arguments.liver:
        own = {name: ("-w", arguments.liver, "--config", name) for name in ("3d_candidate", "3d_cascade_fullres")}
        models = own | models
    for title, options in models.items():
        for name, folder in scans.items():
            usage = timed(AUTOSEG, "predict", *options, "-i", folder, "-o", root / f"{name}-masks", "--overwrite")
            print(f"  {title}, {name}: {usage.seconds:.1f} s, {usage.peak_gb:.2f} GB", flush=True)


def cases(root, arguments):
    for count in (200, 2000):
        dataset, workspace = root / f"cases{count}", root / f"workspace{count}"
        for number in range(count):
            for folder, array in zip(("images", "labels"), balls(number, shape=(32, 32, 20)), strict=True):
                save(dataset / folder / f"{number}.nii", array.astype(np.int16))
        planning = timed(AUTOSEG, "plan", dataset, "-w", workspace, "--time", "2m")
        training = timed(AUTOSEG, "train", "-w", workspace, "--fold", 0, "--config", "3d_candidate", "--steps", 30)
        print(
            f"  {count} cases: plan {planning.peak_gb * 1024:.0f} MB, {planning.seconds:.0f} s; train "
            f"{training.peak_gb * 1024:.0f} MB, {training.seconds:.0f} s",
            flush=True,
        )
