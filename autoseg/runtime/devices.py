"""Running a network on a device."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from autoseg.core.errors import AutosegError
from autoseg.core.parallel import cores
from autoseg.core.progress import warn
from autoseg.networks.saliency import SaliencyNetwork
from autoseg.plans.budget import Device, DeviceKind
from autoseg.plans.configuration import Precision

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _is_native(precision: Precision) -> bool:
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")()


def has_native_bf16() -> bool:
    """Returns whether the CPU computes in bf16 without emulation."""
    return _is_native("bf16")


@cache
def _native_on_cpu(precision: Precision) -> Precision:
    if precision == "fp32" or _is_native(precision):
        return precision
    warn(f"This processor would emulate {precision}, many times more slowly, so the networks run in fp32.")
    return "fp32"


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an exception class for this. Those of the CPU and MPS, and cuDNN, say it in words."""
    words = "out of memory", "can't allocate memory", "ALLOC_FAILED", "unable to find an engine"
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


def to_device(values: Any, device: str | torch.device) -> Tensor:
    """Returns an array on the device. On CUDA the copy is queued, so that the host does not wait for earlier work."""
    tensor = torch.as_tensor(values)
    if torch.device(device).type in ("cpu", "mps"):
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def memory_guard(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise AutosegError(f"The device ran out of memory. {remedy}") from error
        raise


@dataclass(frozen=True)
class Runtime:
    """Where and how a network runs: the one code path of CPU, CUDA and MPS."""

    kind: DeviceKind
    precision: Precision
    channels_last: bool

    @staticmethod
    def of(device: Device) -> "Runtime":
        """A plan's precision may be another machine's, as virtual processors of several generations share a name."""
        precision = _native_on_cpu(device.precision) if device.kind == "cpu" else device.precision
        return Runtime(device.kind, precision, device.channels_last)

    @property
    def dtype(self) -> torch.dtype:
        return _TYPES[self.precision]

    def _layout(self, ndim: int) -> torch.memory_format:
        if not self.channels_last:
            return torch.contiguous_format
        return torch.channels_last if ndim == 4 else torch.channels_last_3d

    def place(self, network: nn.Module) -> None:
        if self.kind == "cuda":  # tuning pays only where shapes repeat, which a saliency stage's crops do not
            torch.backends.cudnn.benchmark = not isinstance(network, SaliencyNetwork)
        elif self.kind == "cpu":
            _keep_freed_memory()
        if torch.get_num_threads() > cores():
            torch.set_num_threads(cores())
        network.to(self.kind)
        for parameter in network.parameters():
            if parameter.ndim > 3:
                parameter.data = parameter.data.to(memory_format=self._layout(parameter.ndim))

    def _call(self, network: Callable[..., list[Tensor]], batch: Tensor, levels: int) -> list[Tensor]:
        batch = batch.to(self.kind, memory_format=self._layout(batch.ndim))
        with torch.autocast(self.kind, self.dtype, enabled=self.precision != "fp32"):
            return network(batch, levels)

    def run(self, network: Callable[..., list[Tensor]], batch: Tensor, levels: int = 1) -> list[Tensor]:
        """Returns logits in single precision, finest first."""
        # Softmax and sums over a handful of classes are quicker with the classes on the slow axis.
        return [level.contiguous().float() for level in self._call(network, batch, levels)]

    @torch.inference_mode()
    def infer(self, network: nn.Module, batch: Tensor) -> Tensor:
        """Returns the finest logits, in the precision and layout that they come in."""
        return self._call(network, batch, 1)[0]

    def synchronise(self) -> None:
        if self.kind != "cpu":
            getattr(torch, self.kind).synchronize()


@cache
def _keep_freed_memory() -> None:
    """glibc hands each freed feature map back to the kernel, so every step would fault its pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**30)
