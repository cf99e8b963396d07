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
from autoseg.plans.budget import Device, DeviceKind
from autoseg.plans.configuration import Precision

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_native_bf16() -> bool:
    """Returns whether the CPU computes in bf16 without emulation."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an exception class for this. Those of the CPU and MPS, and cuDNN, say it in words."""
    words = "out of memory", "can't allocate memory", "ALLOC_FAILED", "unable to find an engine"
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


def to_device(values: Any, device: str | torch.device) -> Tensor:
    """Returns an array on the device. On CUDA the copy is queued, so that the host does not wait for earlier work."""
    tensor = torch.as_tensor(values)
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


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
        return Runtime(device.kind, device.precision, device.channels_last)

    @property
    def dtype(self) -> torch.dtype:
        return _TYPES[self.precision]

    def _layout(self, ndim: int) -> torch.memory_format:
        if not self.channels_last:
            return torch.contiguous_format
        return torch.channels_last if ndim == 4 else torch.channels_last_3d

    def place(self, network: nn.Module) -> None:
        if self.kind == "cuda":
            torch.backends.cudnn.benchmark = True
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
