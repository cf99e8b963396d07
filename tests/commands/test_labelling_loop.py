"""Rounds of `suggest`, `accept` and `train --continue`: no test scan is learnt, and each command names the next."""

from pathlib import Path

import pytest

from tests.commands.test_suggest import DRAFTS, GO_ON, OURS, VALUES, data, edit  # noqa: F401  (a fixture)
from tests.helpers import balls, ok, refused, save

SPACE = Path("runs/balls")


@pytest.fixture
def root(data):  # noqa: F811
    return data


def add_test_set(root, **seeds):
    for name, seed in seeds.items():
        for folder, array in zip(("imagesTs", "labelsTs"), balls(seed, values=VALUES), strict=True):
            save(root / folder / f"{name}.nii.gz", array)


def test_groups_may_name_the_scans_that_have_no_labels_yet(root):
    add_test_set(root, tested=74)
    Path("groups.csv").write_text("case,patient\ncase0,p\ncase1,p\na,p\ntested,q\n")
    assert "6 cases of 5 patients" in ok("check", root, "--groups", "groups.csv")
    Path("groups.csv").write_text("case,patient\ncase0,p\ncase11,p\na,p\n")
    assert "case11, which is not a case" in refused("check", root, "--groups", "groups.csv")
