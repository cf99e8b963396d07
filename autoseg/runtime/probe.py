"""Measuring how fast a device trains, and in which precision and memory layout."""

import contextlib
import itertools
import time

import torch

from autoseg.core.parallel import memory_bytes, workers
from autoseg.core.units import GB
from autoseg.networks.cost import cost_of
from autoseg.networks.unet import UNet
from autoseg.plans.budget import Device, DeviceKind
from autoseg.plans.configuration import Precision
from autoseg.plans.network import Network
from autoseg.runtime.devices import Runtime, has_native_bf16, memory_guard

# Base width and patch of a probe that is large enough to keep the device busy.
_PROBES = {"cpu": (16, 24), "mps": (16, 64), "cuda": (32, 96)}


def _memory_gb(kind: DeviceKind) -> float:
    if kind == "cuda":
        return torch.cuda.mem_get_info()[1] / GB
    return (torch.mps.recommended_max_memory() if kind == "mps" else memory_bytes()) / GB


def _precisions(kind: DeviceKind) -> list[Precision]:
    if kind == "cuda":
        return ["fp32", "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"]
    if kind == "mps":
        return ["fp32", "fp16"]
    # Without oneDNN's support, one bf16 step would take longer than the whole measurement should.
    return ["fp32", "bf16"] if has_native_bf16() else ["fp32"]


def measure(kind: DeviceKind, name: str) -> tuple[Device, bool]:
    """Returns the device, and whether the measurement had the cores to itself."""
    width, side = _PROBES[kind]
    side = side if _memory_gb(kind) > 10 else min(side, 64)
    spec = Network(
        name="unet",
        features_per_stage=(width, 2 * width, 4 * width),
        kernel_sizes=((3, 3, 3),) * 3,
        strides=((1, 1, 1), (2, 2, 2), (2, 2, 2)),
        blocks_per_stage=(2, 2, 2),
        decoder_convs_per_stage=(1, 1),
    )
    # On a CPU channels-last gains with the patch, and on the probe's small one the two are too close to call.
    layouts = (True,) if kind == "cpu" else (False, True)
    runtimes = [Runtime(kind, precision, last) for precision in _precisions(kind) for last in layouts]
    with memory_guard("Free it of other work, or use another --device."):
        timings = {runtimes[0]: _time_step(spec, runtimes[0], side)}
    for runtime in runtimes[1:]:
        with contextlib.suppress(RuntimeError):  # the device lacks a kernel for that precision or layout
            timings[runtime] = _time_step(spec, runtime, side)
    best = min(timings, key=lambda runtime: timings[runtime][0])
    seconds, busy_cores = timings[best]
    cost = cost_of(spec, (side,) * 3, 1, 2)
    fixed = min(_time_step(spec, best, 8)[0], seconds / 2)  # a step on next to no voxels
    device = Device(
        kind=kind,
        name=name,
        memory_gb=round(_memory_gb(kind), 1),
        precision=best.precision,
        channels_last=best.channels_last,
        gflops=float(f"{2 * 3 * cost.work / (seconds - fixed) / 1e9:.2g}"),
        layer_seconds=float(f"{fixed / cost.layers:.2g}"),
        file_workers=workers(),
        measured=True,
    )
    return device, kind != "cpu" or busy_cores > 0.75 * torch.get_num_threads()


def _time_step(spec: Network, runtime: Runtime, side: int) -> tuple[float, float]:
    """Returns the seconds of the quickest forward and backward pass at batch 2, and the cores that were busy in all."""
    with torch.random.fork_rng(devices=[]):
        network = UNet(spec, 1, 2)
        batch = torch.randn(2, 1, side, side, side).to(runtime.kind)
    runtime.place(network)
    ticks, processor_time = [time.perf_counter()], time.process_time()
    while len(ticks) < 3 or (len(ticks) < 9 and ticks[-1] - ticks[1] < 0.4):
        runtime.run(network, batch)[0].square().mean().backward()
        runtime.synchronise()
        ticks.append(time.perf_counter())
    quickest = min(after - before for before, after in itertools.pairwise(ticks))
    return quickest, (time.process_time() - processor_time) / (ticks[-1] - ticks[0])
