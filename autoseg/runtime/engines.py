"""The choice of the engine that runs a network in prediction: PyTorch as it stands, or slab by slab."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from autoseg.networks.unet import UNet
from autoseg.runtime.devices import Runtime, has_native_bf16
from autoseg.runtime.slabs import Recycler, SlabUNet

Forward = Callable[[Tensor], Tensor]
_SLAB_VALUES = 2e7  # feature-map values of a tile, from which a CPU is quicker slab by slab


def engines_for(networks: Sequence[nn.Module], runtime: Runtime, tile_values: int = 0) -> list[Forward]:
    """Returns each network as a function from tiles to their finest logits, in the quickest engine for that size."""
    native = runtime.precision == "fp32" or (runtime.precision == "bf16" and has_native_bf16())
    unets = [network for network in networks if isinstance(network, UNet) and tile_values >= _SLAB_VALUES]
    if unets and native and runtime.kind == "cpu" and torch.backends.mkldnn.is_available():
        recycler = Recycler()
        return [SlabUNet(unet, runtime.dtype, recycler) for unet in unets]
    return [partial(runtime.infer, network) for network in networks]
