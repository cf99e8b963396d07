"""The choice of the engine that runs a network in prediction: PyTorch as it stands, or slab by slab on a CPU.

The slabs' convolutions are direct, Winograd's or in int8. They rest on operators that torch does not document, so each
engine is tried against the plain network before it is used.
"""

import timeit
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn

from autoseg.core.progress import say
from autoseg.networks.unet import UNet
from autoseg.plans.network import Network
from autoseg.runtime.convolutions import Convolution, channels_last
from autoseg.runtime.devices import Runtime, has_native_bf16
from autoseg.runtime.int8 import Int8Convolution
from autoseg.runtime.slabs import Recycler, SlabUNet
from autoseg.runtime.winograd import WinogradConvolution

Forward = Callable[[Tensor], Tensor]
_SLAB_VALUES = 2e7  # feature-map values of a tile, from which a CPU is quicker slab by slab
_WINOGRAD_VALUES = 2e6  # and from which it is in 3D and single precision, for the sake of Winograd's convolutions
# The error that rounding explains, as a share of the logits' spread.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05, torch.int8: 0.1}
_OPERATOR_ERRORS = (AttributeError, RuntimeError, TypeError)  # of one that is gone, unsupported or changed
_PLAIN = Runtime("cpu", "fp32", channels_last=False)
_PROBE = Network(
    name="unet",
    features_per_stage=(32, 32),
    kernel_sizes=((3, 3, 3),) * 2,
    strides=((1, 1, 1), (2, 2, 2)),
    blocks_per_stage=(2, 1),
    decoder_convs_per_stage=(1,),
)


def engines_for(
    networks: Sequence[nn.Module], runtime: Runtime, tile_values: int = 0, *, int8: bool = False
) -> list[Forward]:
    """Returns each network as a function from tiles to their finest logits, in the quickest engine for that size."""
    native = runtime.precision == "fp32" or (runtime.precision == "bf16" and has_native_bf16())
    unets = [net for net in networks if isinstance(net, UNet) and net.norm == "instance"]
    large = tile_values >= _SLAB_VALUES
    volumes = all(next(unet.parameters()).ndim == 5 for unet in unets)
    gains = large or (runtime.precision == "fp32" and volumes and tile_values >= _WINOGRAD_VALUES)
    slabs = unets and native and runtime.kind == "cpu" and torch.backends.mkldnn.is_available()
    dtype, recycler = runtime.dtype, Recycler()
    if int8 and slabs and large and int8_pays(dtype) and _works(Int8Convolution, dtype):
        engines = [SlabUNet(unet, dtype, recycler, Int8Convolution) for unet in unets]
        if all(_agrees(*pair, runtime, _TOLERANCE[torch.int8]) for pair in zip(engines, unets, strict=True)):
            return list(engines)
        say(f"This network is too sensitive for int8, so it runs in {runtime.precision}.")
    convolution = WinogradConvolution if dtype == torch.float32 else Convolution
    if slabs and gains and _works(convolution, dtype):
        return [SlabUNet(unet, dtype, recycler, convolution) for unet in unets]
    return [partial(runtime.infer, network) for network in networks]


@cache
def int8_pays(dtype: torch.dtype) -> bool:
    """Returns whether int8 is right and quick here. Without VNNI its sums overflow, and AMX is as quick in bf16."""
    weight, x = torch.ones(64, 64, 3, 3, 3), channels_last(torch.ones(1, 64, 4, 24, 24), dtype)
    try:
        ways = [partial(kind(weight, (1, 1, 1), dtype), x, slice(0, 4)) for kind in (Int8Convolution, Convolution)]
        if torch.cpu._is_amx_tile_supported() or not torch.allclose(ways[0](), ways[1](), rtol=0.02):
            return False
    except _OPERATOR_ERRORS:
        return False
    integer, floating = (min(timeit.repeat(way, number=1, repeat=7)) for way in ways)
    return integer < 1.5 * floating  # far from either outcome: this only catches oneDNN's reference code


@cache
def _works(convolution: type[Convolution], dtype: torch.dtype) -> bool:
    """Returns whether the slabs give a small network's logits with this torch."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = UNet(_PROBE, 1, 3)
    tolerance = _TOLERANCE[torch.int8 if convolution is Int8Convolution else dtype]
    try:
        works = _agrees(SlabUNet(network, dtype, Recycler(), convolution), network, _PLAIN, tolerance)
    except _OPERATOR_ERRORS:
        works = False
    if not works:
        say(f"A quick way to run the network fails its check with torch {torch.__version__}, so a slower one is used.")
    return works


@torch.inference_mode()
def _agrees(engine: Forward, network: UNet, runtime: Runtime, tolerance: float) -> bool:
    total_stride = torch.tensor([up.stride for up in network.decoder.transpconvs]).prod(0)
    shape = (2 * total_stride).clamp(min=16).tolist()
    inputs = next(network.parameters()).shape[1]
    tile = torch.randn(1, inputs, *shape, generator=torch.Generator().manual_seed(0))
    expected = runtime.infer(network, tile).float()
    return bool((engine(tile) - expected).square().mean().sqrt() <= tolerance * expected.std())
