"""What this machine has. torch takes seconds to import, so it is asked only what nothing else can tell."""

import contextlib
import os
import platform
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import platformdirs

from autoseg.core.errors import AutosegError, unknown
from autoseg.core.files import digest, read_json, write_json
from autoseg.core.parallel import cores, memory_bytes, workers
from autoseg.plans.budget import Device, DeviceKind

_PROBE_VERSION = 4
# For planning on a machine without the GPU: a modest card. `train` measures the real one and plans again.
_ASSUMED_GFLOPS = {"cuda": 20_000, "mps": 1_000}
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/dev/kfd")  # NVIDIA's, Jetson's, WSL's and AMD's


def is_available(kind: DeviceKind) -> bool:
    if kind == "cpu":
        return True
    if platform.system() == "Linux" and not any(map(os.path.exists, _GPU_DRIVERS)):
        return False
    import torch

    return getattr(torch, kind).is_available()


def unusable_gpu() -> str | None:
    """Returns why torch cannot use this machine's GPU, if it has one that is going unused."""
    import torch

    if platform.system() == "Darwin":
        unused = platform.machine() == "arm64" and not is_available("mps")
        return "present, but torch finds no mps device. Update macOS and torch." if unused else None
    if is_available("cuda") or not (any(map(os.path.exists, _GPU_DRIVERS)) or shutil.which("nvidia-smi")):
        return None
    if not (torch.version.cuda or torch.version.hip):
        return "a driver is present, but this build of torch is for CPUs. Install the build for your GPU."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"a driver is present, but torch finds no GPU under CUDA_VISIBLE_DEVICES='{visible}'."
    return "a driver is present, but torch cannot use it. It may be too old for this build of torch."


def device_kind(name: str) -> DeviceKind:
    """Returns the device of that name, whether this machine has it or not; for `auto`, the best that it has."""
    for kind in ("cuda", "mps", "cpu"):
        if name.lower() == kind or (name.lower() == "auto" and is_available(kind)):
            return kind
    raise unknown("device", name, ("auto", *get_args(DeviceKind)))


def available_kind(name: str) -> DeviceKind:
    if not is_available(kind := device_kind(name)):
        raise AutosegError(
            f"torch {version('torch')} finds no {kind} device on this machine. "
            "Use --device cpu, or install the build of torch for your GPU."
        )
    return kind


def describe(kind: DeviceKind) -> Device:
    """Returns the device, measured once per machine, so that the same request always gives the same plan."""
    if not is_available(kind):
        return Device(
            kind=kind,
            name="not on this machine",
            memory_gb=8,
            precision="fp16" if kind == "cuda" else "fp32",
            channels_last=False,
            gflops=_ASSUMED_GFLOPS[kind],
            layer_seconds=5e-4,
            file_workers=workers(),
            measured=False,
        )
    name = _name(kind)
    machine = platform.node(), _processor("flags"), memory_bytes() >> 30
    key = digest(_PROBE_VERSION, machine, kind, name, version("torch"))
    path = platformdirs.user_cache_path("autoseg") / f"device-{key}.json"
    with contextlib.suppress(AutosegError):
        return read_json(path, Device)
    from autoseg.runtime.probe import measure

    device, undisturbed = measure(kind, name)
    if undisturbed:
        with contextlib.suppress(AutosegError):  # a home folder that cannot be written only costs the time again
            write_json(path, device)
    return device


def _name(kind: DeviceKind) -> str:
    if kind == "cuda":
        import torch

        return torch.cuda.get_device_name()
    name = processor_name()
    return f"{name}, {os.environ.get('OMP_NUM_THREADS') or cores()} cores" if kind == "cpu" else name


def processor_name() -> str:
    return _processor("model name") or platform.processor() or platform.machine()


def _processor(field: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")
