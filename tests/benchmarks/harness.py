"""What the benchmarks share: where things are, and commands timed from outside."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from autoseg.runtime.machine import describe

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"
PEER = ROOT / ".peer" / "bin"  # from `make peer`
AUTOSEG = Path(sys.executable).with_name("autoseg")


@dataclass
class Usage:
    seconds: float
    peak_gb: float


# A process inherits its parent's peak memory, so a small one stands between this one and the command.
_MEASURE = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("\\n", status, time.perf_counter() - started, usage.ru_maxrss / 2**20)
"""


def timed(*command, refusal=None, **options):
    """Runs a command to its end, or to a `refusal` with those words. Its output is shown only if it does otherwise."""
    arguments = [sys.executable, "-S", "-c", _MEASURE, *map(str, command)]
    log = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options).stdout
    status, seconds, peak_gb = log.split()[-3:]
    if (status == "0" or refusal not in log) if refusal else status != "0":
        sys.exit(f"{command} failed:\n{log}")
    return Usage(float(seconds), float(peak_gb))


def peer_environment(root):
    if not PEER.is_dir():
        sys.exit("This benchmark runs nnU-Net. Install it with `make peer`.")
    return os.environ | {f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")}


def hardware():
    device = describe("cpu")
    return f"{device.name}, {device.precision}, measured at {device.gflops:g} GFLOP/s"
