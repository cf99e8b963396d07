"""Installs the committed project outside the checkout, from a wheel and from a git URL, and runs the commands.

They include predicting with a model that this environment has exported.

python -m tests.benchmarks.install
"""

import sys
import tempfile
import zipfile
from pathlib import Path

from autoseg.datasets.phantoms import write_phantoms
from tests.benchmarks.harness import AUTOSEG, ROOT, timed


def main():
    with tempfile.TemporaryDirectory() as folder:
        scratch, url = Path(folder), f"git+{ROOT.as_uri()}"
        write_phantoms(scratch / "data/images", scratch / "data/labels", range(5))
        for command in ("run data --time 30s", "export -o model.zip", "predict -i data/images -o masks"):
            timed(AUTOSEG, *command.split(), cwd=scratch)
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
                "report",
                "predict -i ../data/images -o masks -m ../model.zip",
            ):
                timed(home / "venv/bin/autoseg", *command.split(), cwd=home)
            same = [
                path.read_bytes() == (home / "masks" / path.name).read_bytes() for path in scratch.glob("masks/*.gz")
            ]
            print(f"From {name}: the commands ran, and an exported model gave {sum(same)} of {len(same)} masks alike.")


if __name__ == "__main__":
    main()
