"""A pretend CUDA device, for a machine without one.

Its tensors report the `meta` device and hold real values on the CPU. As on a GPU, they cannot be mixed with the
host's tensors or turned into arrays. Whatever would make the host wait for a GPU is noted in `waits`.
"""

import contextlib
import traceback

import torch
import torch._dynamo  # a dispatch mode imports it, which must happen before torch is patched
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from autoseg.runtime import machine

aten = torch.ops.aten
_READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2, aten.bincount}
_COMPOSITE = {aten.to, aten.item, aten.is_nonzero}  # in inference mode they arrive whole
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device="meta", **layout)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} ran on the pretend device from another thread, or after the test")


class _Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.launches = [], 0

    def wait(self):
        frames = [frame for frame in traceback.extract_stack() if "site-packages" not in frame.filename]
        self.waits.append(next(f"{f.filename}:{f.lineno}" for f in frames[::-1] if f.filename != __file__))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operation = dict(kwargs or {}), func.overloadpacket
        if operation in _COMPOSITE:
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        here = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
        lands_here = kwargs["device"].type == "meta" if kwargs.get("device") else bool(here)
        if not here and not lands_here:
            return func(*args, **kwargs)
        self.launches += not func.is_view
        on_host = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
        if operation in (aten._to_copy, aten.copy_):
            crosses = len(here) == 1 if operation is aten.copy_ else bool(here) != lands_here
            queued = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
            if crosses and not queued and (on_host or operation is aten._to_copy):
                self.wait()
        elif operation in _INDEXING and isinstance(args[0], OnDevice):
            if on_host or any(index is not None and index.dtype == torch.bool for index in args[1]):
                self.wait()
        elif operation in _READS:
            self.wait()
        else:
            assert not (here and on_host), f"{func} mixes the device's tensors with the host's"
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        given = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}

        def place(result):
            if not isinstance(result, torch.Tensor):
                return result
            if id(result) in given and func._schema.is_mutable:
                return given[id(result)]
            # A view of an ordinary tensor is ordinary, even in inference mode.
            with torch.inference_mode(args[0].is_inference()) if func.is_view else contextlib.nullcontext():
                return OnDevice(result) if lands_here else result

        args_held, kwargs_held = tree_map(lambda leaf: getattr(leaf, "held", leaf), (args, kwargs))
        return tree_map(place, func(*args_held, **kwargs_held))


class _Names(TorchFunctionMode):
    """Maps "cuda" to the pretend device, and handles the calls that never reach a kernel."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")) == "cuda":
            kwargs["device"] = "meta"
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            args = ["meta" if isinstance(arg, str | torch.device) and str(arg) == "cuda" else arg for arg in args]
        if func is torch.Tensor.tolist and isinstance(args[0], OnDevice):
            return args[0].cpu().tolist()
        if func is torch.Tensor.numpy and isinstance(args[0], OnDevice):
            assert kwargs.get("force"), "numpy() of a tensor on the device"
            return args[0].detach().cpu().numpy()
        if func is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to("meta")
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs | {"device": None}).to("meta")
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], OnDevice):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(torch.tensor(p) if isinstance(p, list) else p for p in parts), *args[2:]
        return func(*args, **kwargs)


@contextlib.contextmanager
def pretend_gpu(monkeypatch):
    """Makes `cuda` available. It gives an object with the `waits` so far, and the number of `launches`."""
    kernels, generator = _Kernels(), torch.Generator
    monkeypatch.setattr(machine, "is_available", lambda kind: kind != "mps")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch, "Generator", lambda device: generator())
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    stubs = {
        "get_device_name": lambda: "pretend",
        "current_device": lambda: 0,
        "device": lambda number: contextlib.nullcontext(),
        "synchronize": kernels.wait,
        "max_memory_allocated": lambda: 2**20,
        "mem_get_info": lambda: (0, 2**33),  # no room for a CUDA graph, which only a real GPU can record
        "memory_reserved": lambda: 2**20,
        **dict.fromkeys(["set_per_process_memory_fraction", "reset_peak_memory_stats", "empty_cache"], lambda *_: None),
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(torch.cuda, name, stub)
    with _Names(kernels), kernels:
        yield kernels
