"""Small generated datasets, and the commands run in this process."""

import contextlib
import io
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import pytest

from autoseg.cli import main
from autoseg.planners.planner import Request, make_plan
from autoseg.plans.budget import Budget, Device
from autoseg.plans.fingerprint import CaseFacts, ChannelFacts, Fingerprint, LabelFacts
from autoseg.plans.labels import Labels
from autoseg.plans.model import TrainingSpec

DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real scans in ../shared/data are absent")

LAPTOP = Device(
    kind="cpu",
    name="laptop",
    memory_gb=16,
    precision="fp32",
    channels_last=True,
    gflops=100,
    layer_seconds=0.001,
    file_workers=2,
    measured=True,
)
MASKS = "[!.]*.*[!v]"  # in a folder of predictions: neither what is hidden nor the CSV
AFFINE = np.array([[2.0, 0, 0, -20], [0, 2, 0, 31], [0, 0, 3, 7], [0, 0, 0, 1]])
ORIENTATIONS = [
    np.column_stack([order, flips])
    for order in itertools.permutations(range(3))
    for flips in itertools.product((1, -1), repeat=3)
]


@dataclass
class Result:
    code: int
    text: str


def run(*arguments):
    """A command's exit status and all that it printed. An exception other than an exit fails the test."""
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    code = stop.value.code
    if "bug in autoseg" in str(code):
        raise stop.value.__context__
    return Result(1, text.getvalue() + code) if isinstance(code, str) else Result(code or 0, text.getvalue())


def ok(*arguments):
    result = run(*arguments)
    assert result.code == 0, result.text
    return result.text


def refused(*arguments):
    result = run(*arguments)
    assert result.code != 0, result.text
    return result.text


def balls(seed, shape=(24, 22, 16), values=(1, 2)):
    """A CT-like image and its labels: a bright ball with a darker core, somewhere in a body."""
    rng = np.random.default_rng(seed)
    centre = np.array(shape) / 2 + rng.uniform(-3, 3, len(shape))
    distance = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1)
    index = (distance < 6).astype(int) + (distance < 3.5)
    image = np.array([-100, 300, 100])[index] + rng.normal(0, 10, shape)
    return image.astype(np.int16), np.array([0, *values], np.int32)[index]


def save(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, affine), path)
    return path


def load(path):
    return np.asarray(nibabel.load(path).dataobj)


def read(path):
    return json.loads(Path(path).read_text())


def write(path, content):
    Path(path).write_text(json.dumps(content))


def plain_dataset(root, cases=6, values=(1, 2)):
    for number in range(cases):
        image, labels = balls(number, values=values)
        save(root / "images" / f"case{number}.nii.gz", image)
        save(root / "labels" / f"case{number}.nii.gz", labels)
    return root


def dice(first, second):
    return 2 * np.sum(first & second) / (np.sum(first) + np.sum(second))


def fingerprint(shape=(60, 256, 256), spacing=(2.5, 1.0, 1.0), cases=40, thickness=40.0, labels=None, side=None):
    labels = labels or Labels(targets={"organ": (1,)})
    return Fingerprint(
        cases=[
            CaseFacts(name=str(n), patient=n, spacing=spacing, shape=shape, shape_after_crop=shape, labels=(1,))
            for n in range(cases)
        ],
        channels=[
            ChannelFacts(
                name="MR",
                source="",
                mean=0,
                std=1,
                median=0,
                percentile_00_5=-3,
                percentile_99_5=3,
                always_negative=False,
            )
        ],
        labels=labels,
        label_facts=[
            LabelFacts(
                value=1,
                cases=cases,
                volume_mm3=1e5,
                extent_mm=(50, 50, 50),
                thickness_mm=thickness,
                side=side,
                one_organ=True,
                smallest_piece_mm3=5e4,
            )
        ],
        pictures=False,
        median_share_after_crop=1,
        foreground_outside_crop=False,
    )


def plan_for(facts, seconds=None, preset="auto", device=LAPTOP, network=None, memory_gb=None):
    budget = Budget(device=device, seconds=seconds, memory_gb=memory_gb)
    request = Request(
        name="test", dataset=None, preset=preset, network=network, budget=budget, validated=0.2, folds_reason="-"
    )
    return make_plan(facts, request)


def model_for(plan, name=None, **changes):
    configuration = plan.configurations[name or plan.default].replace(**changes)
    return TrainingSpec(
        labels=plan.labels,
        preparation=plan.preparation,
        configuration=configuration,
        length=plan.length,
        seed=0,
        data="",
    )
