"""What is edited, copied or listed after planning and training never gives a wrong result in silence."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import autoseg
from tests.helpers import balls, load, ok, plain_dataset, read, refused, save, write

TRAIN = ("train", "--fold", 0, "--steps", 1)


def write_manifest(path, patients="abcdef"):
    rows = [f"case{n},sc/case{n}.nii.gz,dr/case{n}.nii.gz,{patient}" for n, patient in enumerate(patients)]
    path.write_text("\n".join(["case,CT,label,patient", *rows]))


@pytest.fixture
def manifest():
    root = plain_dataset(Path("listed"))
    (root / "images").rename(root / "sc")
    (root / "labels").rename(root / "dr")
    write_manifest(root / "list.csv")
    return root / "list.csv"


@pytest.mark.parametrize("edited", ["groups", "groups, with a row more", "manifest"])
def test_patients_that_are_joined_after_planning_outdate_the_fold(manifest, edited):
    groups = Path("groups.csv")
    groups.write_text("case,patient\n" + "".join(f"case{n},p{n}\n" for n in range(6)))
    ok("plan", manifest, "-w", "w", "--time", "20s", "--groups", groups)
    ok(*TRAIN, "-w", "w")
    trained, scored = (int(read("w/splits.json")[0][side][0][4:]) for side in ("train", "val"))
    if edited == "manifest":
        write_manifest(manifest, [trained if n == scored else n for n in range(6)])
    elif edited == "groups":
        groups.write_text(groups.read_text().replace(f"p{scored}", f"p{trained}"))
    else:
        groups.write_text(f"{groups.read_text()}case{scored},p{trained}\n")
    for command in (TRAIN, (*TRAIN, "--continue"), ("select",)):
        assert "autoseg plan" in refused(*command, "-w", "w")
    status = autoseg.status(workspace="w")
    assert [(fold.state, fold.dice) for fold in status.folds] == [("outdated", None)]
    assert status.cross_validation is None
    assert status.next_command.startswith("autoseg plan")
