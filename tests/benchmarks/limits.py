"""The time and memory in which input past each limit is refused.

python -m tests.benchmarks.limits WORKSPACE
"""

import os
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.harness import AUTOSEG, timed
from tests.inputs.test_limits import huge_archive, huge_datasets, huge_scans


def main():
    workspace = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        causes = huge_scans(Path("scans"))
        predict = ("predict", "-o", "masks", "-i")
        commands = {
            c: (*predict, p, "-w", workspace) for c, p in zip(causes, sorted(Path("scans").iterdir()), strict=True)
        }
        commands |= {cause: ("plan", folder) for folder, cause in huge_datasets().items()}
        commands["unpacks to"] = (*predict, "scans", "-m", huge_archive("model.zip"))
        for cause, command in commands.items():
            usage = timed(AUTOSEG, *command, refusal=cause)
            print(f"{usage.seconds:4.1f} s  {usage.peak_gb:.2f} GB  {cause}")


if __name__ == "__main__":
    main()
