import re
import shutil
import time
from pathlib import Path

import pytest
import typer.main

from autoseg.cli import build_app
from autoseg.trainers import fold
from tests import nnunet_models
from tests.commands.test_download import serving
from tests.dicom_files import write_rtstruct, write_series
from tests.examples import EXAMPLE, PAGES, run_examples
from tests.helpers import balls, plain_dataset, read, save, write

# Their examples need real data, other packages or a download, or are parts of source files. They have their own tests.
NOT_RUN = "benchmarks", "cells", "public-models", "adding-networks"


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (
                    page.name,
                    anchor,
                )


def test_every_option_is_in_the_manual():
    manual, commands = (
        "".join(page.read_text() for page in PAGES),
        list(typer.main.get_command(build_app()).commands.values()),
    )
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        for parameter in command.params:
            spellings = [name for name in (*parameter.opts, *parameter.secondary_opts) if name.startswith("-")]
            assert not spellings or any(name in manual for name in spellings), spellings


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text()) and page.stem not in NOT_RUN],
    ids=lambda p: p.stem,
)
def test_the_examples_run_as_they_are_written(page, trained, dataset, monkeypatch):
    """On phantoms under the names that the pages use, with each training ending early."""
    monkeypatch.setattr(fold, "_deadline", lambda *_: time.monotonic() + 0.2)
    text, (image, labels) = page.read_text(), balls(9)
    write(dataset / "dataset.json", {})
    for name in ("DATASET", "mine", *["Task03_Liver"] * ("autoseg download" not in text or page.stem == "commands")):
        shutil.copytree(dataset, name)
    if page.stem == "tutorial":  # it deals out the Decathlon's folders
        plain_dataset(dataset, cases=9)
        for folder in ("images", "labels"):
            (dataset / folder).rename(dataset / f"{folder}Tr")
    for folder in ("scans", dataset / "imagesTs"):
        save(Path(folder, "liver_1.nii.gz"), image)
    for folder in ("labels", *["masks"] * ("autoseg predict" not in text and "autoseg.predict" not in text)):
        save(Path(folder, "liver_1.nii.gz"), labels)
    for number in range(3):
        write_rtstruct(
            Path(f"export/{number}.dcm"), write_series(f"export/{number}", image + number), {"liver": labels > 0}
        )
    write_series("dicom", image)
    Path("patients.csv").write_text("case0,a\ncase1,a\n")
    for root in (".", "nnUNet_results/Dataset003_Liver"):
        nnunet_models.write_model(root, "3d_fullres", nnunet_models.configuration((3, 2, 2), (16, 16, 16)))
    if page.stem in ("models", "scale", "nnunet"):  # they start from a trained workspace
        shutil.copytree(trained, "runs/Task03_Liver")
        write(
            "runs/Task03_Liver/plan.json",
            read(trained / "plan.json") | {"dataset": str(Path("Task03_Liver").resolve())},
        )
    with serving(dataset, monkeypatch, re.search(r"download (Task\w+)|$", text)[1] or "Task03_Liver") as server:
        assert run_examples(page, *server.command[2:])
