"""Measuring how fast a device trains, in the quickest precision and memory layout that it gets right."""

import copy
import itertools
import time

import torch

from autoseg.core.errors import AutosegError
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
_GROSS_ERROR = 0.25  # rounding to bf16 stays far below it, and a kernel that misreads its data far above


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


def _spec(width: int) -> Network:
    return Network(
        name="unet",
        features_per_stage=(width, 2 * width, 4 * width),
        kernel_sizes=((3, 3, 3),) * 3,
        strides=((1, 1, 1), (2, 2, 2), (2, 2, 2)),
        blocks_per_stage=(2, 2, 2),
        decoder_convs_per_stage=(1, 1),
    )


def checked_error(runtime: Runtime) -> float:
    """Returns how far a small U-Net's logits or gradients are from the CPU's in fp32, and raises if that is gross."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network, batch = UNet(_spec(8), 1, 2), torch.randn(2, 1, 12, 12, 12)

    def results(runtime: Runtime) -> list[torch.Tensor]:
        runtime.place(placed := copy.deepcopy(network))
        logits = runtime.run(placed, batch)[0]
        logits.square().sum(2).mean().backward()  # large enough not to vanish in fp16
        grads = [parameter.grad for parameter in placed.parameters() if parameter.grad is not None]
        return [logits.detach().cpu(), torch.cat([grad.flatten() for grad in grads]).cpu()]

    pairs = zip(results(runtime), results(Runtime("cpu", "fp32", False)), strict=True)
    error = float(torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max())
    if not error < _GROSS_ERROR:
        raise AutosegError(
            f"With torch {torch.__version__}, this {runtime.kind} device gets a network wrong by {error:.0%} in "
            f"{runtime.precision}. Update torch and the driver, or use another --device."
        )
    return error


def measure(kind: DeviceKind, name: str) -> tuple[Device, bool]:
    """Returns the device, and whether the measurement had the cores to itself."""
    width, side = _PROBES[kind]
    side = side if _memory_gb(kind) > 10 else min(side, 64)
    spec = _spec(width)
    # On a CPU channels-last gains with the patch, and on the probe's small one the two are too close to call.
    layouts = (True,) if kind == "cpu" else (False, True)
    runtimes = [Runtime(kind, precision, last) for precision in _precisions(kind) for last in layouts]
    timings, failures = {}, []
    for runtime in runtimes:
        try:
            with memory_guard("Free it of other work, or use another --device."):
                checked_error(runtime)
                timings[runtime] = _time_step(spec, runtime, side)
        except (AutosegError, RuntimeError) as error:  # the device lacks a kernel for it, or has a faulty one
            failures.append(error)
    if not timings:
        raise failures[0]
    best = min(timings, key=lambda runtime: timings[runtime][0])
    seconds, busy_cores = timings[best]
    cost = cost_of(spec, (side,) * 3, 1, 2)
    fixed = min(_time_step(spec, best, 8)[0], seconds / 2)  # a step on next to no voxels
    computing = seconds - fixed if kind == "cpu" else seconds  # a GPU computes while the host launches
    device = Device(
        kind=kind,
        name=name,
        memory_gb=round(_memory_gb(kind), 1),
        precision=best.precision,
        channels_last=best.channels_last,
        gflops=float(f"{2 * 3 * cost.work / computing / 1e9:.2g}"),
        layer_seconds=float(f"{fixed / cost.layers:.2g}"),
        file_workers=workers(),
        measured=True,
    )
    return device, kind != "cpu" or busy_cores > 0.75 * torch.get_num_threads()


def _time_step(spec: Network, runtime: Runtime, side: int) -> tuple[float, float]:
    """Returns the seconds of the quickest forward and backward pass at batch 2, and the cores that were busy in all."""
    with torch.random.fork_rng(devices=[]):
        network = UNet(spec, 1, 2).eval()  # for the plain convolutions, whose speed holds for 2D and prediction too
        batch = torch.randn(2, 1, side, side, side).to(runtime.kind)
    runtime.place(network)
    ticks, processor_time = [time.perf_counter()], time.process_time()
    while len(ticks) < 3 or (len(ticks) < 9 and ticks[-1] - ticks[1] < 0.4):
        runtime.run(network, batch)[0].square().mean().backward()
        runtime.synchronise()
        ticks.append(time.perf_counter())
    quickest = min(after - before for before, after in itertools.pairwise(ticks))
    return quickest, (time.process_time() - processor_time) / (ticks[-1] - ticks[0])
