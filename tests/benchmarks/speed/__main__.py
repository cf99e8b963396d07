"""Prediction beside nnU-Net: both tools in turn, on the same cores.

python -m tests.benchmarks.speed [PART ...] [--liver WORKSPACE] [--keep DIR]

`memory` and `fast` use trained workspaces of autoseg: Liver's, and any others after --also.
"""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks.harness import hardware
from tests.benchmarks.speed import agreement, full_size, scale, shortcuts, total

PARTS = {
    "agreement": agreement.agreement,
    "resampling": full_size.resampling,
    "liver": full_size.liver,
    "shortcuts": shortcuts.shortcuts,
    "released": shortcuts.released,
    "mirrored": shortcuts.mirrored,
    "total-masks": total.total_masks,
    "total-speed": total.total_speed,
    "fast": scale.fast,
    "memory": scale.memory,
    "cases": scale.cases,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--liver", type=Path)
    parser.add_argument("--also", type=Path, nargs="*", default=[])
    parser.add_argument("--trained", type=Path, nargs="*", default=[], help="workspaces whose sets have test scans")
    parser.add_argument("--config", help="the configuration for `shortcuts`, if not the default")
    parser.add_argument("--mirrored", action="store_true", help="`shortcuts` with mirroring, on the labelled slices")
    parser.add_argument("--old", type=Path, help="the `autoseg` program of an earlier commit")
    parser.add_argument("--orientations", nargs="*", default=["RAS", "LPS", "PIL"])
    parser.add_argument("--keep", type=Path, help="where the models and scans are made, if they are to be kept")
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        (root := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in arguments.parts or PARTS:
            print(f"\n{name}", flush=True)
            PARTS[name](root.absolute(), arguments)


if __name__ == "__main__":
    main()
