"""`autoseg doctor`."""

import contextlib
import io
import platform
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch

from autoseg.api.plan import plan
from autoseg.api.predict import predict
from autoseg.api.train import train
from autoseg.core.errors import AutosegError, explain
from autoseg.core.parallel import cores, memory_bytes
from autoseg.core.progress import say, without_notes
from autoseg.core.units import counted, format_bytes
from autoseg.datasets.phantoms import write_phantoms
from autoseg.plans.budget import DeviceKind
from autoseg.runtime import probe
from autoseg.runtime.devices import Runtime
from autoseg.runtime.machine import available_kind, describe, unusable_gpu

_PACKAGES = ("autoseg", "numpy", "scipy", "SimpleITK", "nibabel", "pydicom", "batchgenerators", "acvl-utils")
_STEPS = 25


def doctor(*, device: str = "auto") -> dict[str, str]:
    """Prints and returns the versions, the device and its limits, and how a short trial on phantoms went.

    It raises an error after printing, if a check failed. It reads none of the user's data.
    """
    findings = {
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}, Python {platform.python_version()}",
        "packages": ", ".join([*(f"{name} {version(name)}" for name in _PACKAGES), f"torch {torch.__version__}"]),
        "limits": f"{counted(cores(), 'core')}, {format_bytes(memory_bytes())} of memory",
    }
    if reason := unusable_gpu():
        findings["GPU"] = reason
    checks: dict[str, Callable[[DeviceKind], str]] = {"device": _device, "numerics": _numerics, "trial": _trial}
    failed = None
    for name, check in checks.items():
        say(f"Checking the {name}.")
        try:
            findings[name] = check(available_kind(device))
        except Exception as error:  # whatever it is, it belongs in the report
            findings[name], failed = f"FAILED: {explain(error)}", error
            break
    print("```", *(f"{name + ':':10}{finding}" for name, finding in findings.items()), "```", sep="\n")
    if failed:
        raise AutosegError("A check failed. If you report it, paste the block above.") from failed
    return findings


def _device(kind: DeviceKind) -> str:
    device = describe(kind)
    backend = f", CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}" if kind == "cuda" else ""
    return f"{kind}: {device.name}{backend}, {device.memory_gb:g} GB, {device.precision}, {device.gflops:g} GFLOP/s"


def _numerics(kind: DeviceKind) -> str:
    error = probe.checked_error(Runtime.of(describe(kind)))
    return f"a forward and backward pass is within {error:.1e} of the CPU's plain one"


def _trial(kind: DeviceKind) -> str:
    with tempfile.TemporaryDirectory() as folder, without_notes(), contextlib.redirect_stdout(io.StringIO()):
        root = Path(folder)
        write_phantoms(root / "data/images", root / "data/labels", range(2))
        plan(root / "data", workspace=root / "workspace", time="30s", device=kind)
        started = time.monotonic()
        train("all", workspace=root / "workspace", steps=_STEPS, device=kind)
        trained = time.monotonic()
        predict(root / "data/images", root / "masks", workspace=root / "workspace", device=kind)
        seconds = trained - started, time.monotonic() - trained
    return f"{_STEPS} steps in {seconds[0]:.1f} s, and 2 phantoms predicted in {seconds[1]:.1f} s"
