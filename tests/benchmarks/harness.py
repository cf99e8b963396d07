"""What the benchmarks share: where things are, and commands timed from outside."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from autoseg.networks.machine import describe

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"
PEER = ROOT / ".peer" / "bin"  # from `make peer`
AUTOSEG = Path(sys.executable).with_name("autoseg")


@dataclass
class Usage:
    seconds: float
    peak_gb: float


def timed(*command, **options):
    """Runs a command to its end. Its output is shown only if it fails."""
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log, **options)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    return Usage(seconds, usage.ru_maxrss / 2**20)


def peer_environment(root):
    if not PEER.is_dir():
        sys.exit("This benchmark runs nnU-Net. Install it with `make peer`.")
    return os.environ | {f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")}


def hardware():
    device = describe("cpu")
    return f"{device.name}, {device.precision}, measured at {device.gflops:g} GFLOP/s"
