"""Installs the committed project outside the checkout, from a wheel and from a git URL, and runs the commands.

python -m tests.benchmarks.install
"""

import sys
import tempfile
import zipfile
from pathlib import Path

from autoseg.datasets.phantoms import write_phantoms
from tests.benchmarks.harness import ROOT, timed


def main():
    with tempfile.TemporaryDirectory() as folder:
        scratch, url = Path(folder), f"git+{ROOT.as_uri()}"
        write_phantoms(scratch / "data/images", scratch / "data/labels", range(5))
        timed(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", scratch, url)
        (wheel,) = scratch.glob("*.whl")
        print("The wheel holds", sorted({name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}))
        for name, source in (("wheel", wheel), ("git", url)):
            home = scratch / name
            timed(sys.executable, "-m", "venv", home / "venv")
            timed(home / "venv/bin/pip", "install", "-c", ROOT / "constraints.txt", source)
            for command in (
                "plan ../data --time 30s",
                "train --fold 0 --steps 5",
                "predict -i ../data/images -o masks",
            ):
                timed(home / "venv/bin/autoseg", *command.split(), cwd=home)
            print(
                f"From {name}: plan, train and predict ran, and wrote {len(list(home.glob('masks/*.nii.gz')))} masks."
            )


if __name__ == "__main__":
    main()
