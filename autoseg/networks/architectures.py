"""The table of networks. It imports no torch, so that `plan` starts at once. docs/adding-networks.md adds a row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autoseg.core.errors import unknown
from autoseg.plans.network import Network, NetworkName, Sizes

_MOST_POSITIONS = 1024  # that attend to each other
_DUAL_PATH_WIDTHS = (8, 8, 8, 8, 12, 12, 16, 16), (16,) * 8, (30, 30, 40, 40, 40, 40, 50, 50)
_TRIPLANAR_WIDTHS = (12, 8, 32), (16, 16, 48), (32, 16, 100)
DENSE_PER_FEATURE = 3  # the width of dual-path's dense layers, to that of its paths
DENSE_TAPS = 4  # triplanar's first dense layer sees so many places along each axis

Layer = tuple[int, int, int]  # voxels, weights per output, and outputs
Count = tuple[list[Layer], int, int]  # the layers, and the operations and values beside theirs


@dataclass(frozen=True)
class Architecture:
    backbone: str  # the import path of its Backbone
    count: Callable[[Network, int, int, int], Count]  # from the spec, the patch's voxels, inputs and outputs
    changes: Callable[[Network, Sizes], dict[str, object]] = lambda unet, patch: {}  # to the planned U-Net's spec


def _attention(unet: Network, patch: Sizes) -> dict[str, object]:
    coarsest = math.prod(patch) / math.prod(unet.total_stride)
    return {"attention_stages": 2 if coarsest * math.prod(unet.strides[-1]) <= _MOST_POSITIONS else 1}


def _without_decoder(unet: Network, widths: tuple[Sizes, ...]) -> dict[str, object]:
    """Takes the paper's widths where a U-Net would start with 24 features or more, and narrower ones below."""
    features = widths[min(unet.features_per_stage[0] // 8, 3) - 1]
    return {"features_per_stage": features, "blocks_per_stage": (1,) * len(features), "decoder_convs_per_stage": ()}


def _dual_path(unet: Network, patch: Sizes) -> dict[str, object]:
    context = tuple(map(math.prod, zip(*unet.strides[:3], strict=True)))
    kernels, strides = (unet.kernel_sizes[0],) * 4 + ((3,) * unet.ndim,) * 4, (unet.strides[0],) * 7 + (context,)
    return _without_decoder(unet, _DUAL_PATH_WIDTHS) | {"kernel_sizes": kernels, "strides": strides, "dropout": 0.5}


def _triplanar(unet: Network, patch: Sizes) -> dict[str, object]:
    kernels = tuple((size,) * unet.ndim for size in (5, 3, 1))
    return _without_decoder(unet, _TRIPLANAR_WIDTHS) | {"kernel_sizes": kernels, "strides": (unet.strides[0],) * 3}


def _count_dual_path(network: Network, voxels: int, inputs: int, outputs: int) -> Count:
    widths, dense = network.features_per_stage, DENSE_PER_FEATURE * network.features_per_stage[-1]
    path = list(zip(map(math.prod, network.kernel_sizes), (inputs, *widths), widths, strict=False))
    sizes = voxels, voxels // math.prod(network.total_stride)
    layers = [(size, taps * before, after) for size in sizes for taps, before, after in path]
    return [*layers, (voxels, 2 * widths[-1], dense), (voxels, dense, dense), (voxels, dense, outputs)], 0, 0


def _count_triplanar(network: Network, voxels: int, inputs: int, outputs: int) -> Count:
    widths, sizes = network.features_per_stage, (*(kernel[-1] for kernel in network.kernel_sizes[:2]), DENSE_TAPS, 1)
    view = zip(sizes, (inputs, *widths), (*widths, outputs), strict=True)
    return [(voxels, size**2 * before, after) for size, before, after in view] * (3 if network.ndim == 3 else 1), 0, 0


def _count_u_shaped(network: Network, voxels: int, previous: int, outputs: int) -> Count:
    """Counts the U-Net and its variants: residual, with attention, and of inception blocks."""
    flops, values, widths = 0, 0, network.features_per_stage
    layers = [(voxels, widths[0], outputs)]
    decoder_convs = (*reversed(network.decoder_convs_per_stage), 0)
    for level, width in enumerate(widths):
        kernel, voxels = network.kernel_sizes[level], voxels // math.prod(network.strides[level])
        convs = network.blocks_per_stage[level]
        if network.name == "resenc":
            convs = 2 * convs if level else 2 * convs + 1  # the stem
            if level and previous != width:
                layers.append((voxels, previous, width))
            elif level:
                values += voxels * width  # a shortcut that only pools
        if network.name == "uception":  # its stem, or its reduction
            layers.append((voxels, math.prod(kernel) * previous, previous if level else width))
            previous = 2 * previous if level else width
        layers += _stack(network, voxels, kernel, previous, width, convs)
        if len(widths) - level <= network.attention_stages:
            layers += [(voxels, width, 3 * width), (voxels, width, width)]
            flops += 4 * voxels**2 * width
        if convs := decoder_convs[level]:
            upward = math.prod(network.strides[level + 1])
            layers.append((voxels // upward, widths[level + 1], upward * width))
            layers += _stack(network, voxels, kernel, network.decoder_inputs(level), width, convs)
            if network.name == "attention-unet":
                layers += [(voxels, width, width // 2)] * 2 + [(voxels, width // 2, 1)]
                values += voxels * width
        previous = width
    return layers, flops, values


def _stack(network: Network, voxels: int, kernel: Sequence[int], inputs: int, width: int, count: int) -> list[Layer]:
    taps, befores = math.prod(kernel), [inputs] + [width] * (count - 1)
    if network.name != "uception":
        return [(voxels, taps * before, width) for before in befores]
    quarter, wider = max(width // 4, 1), math.prod(size + 2 if size > 1 else 1 for size in kernel)
    branches = [(voxels, taps * (width - 2 * quarter), width - 2 * quarter), (voxels, wider * quarter, quarter)]
    return [layer for before in befores for layer in ((voxels, before, width), *branches)]


ARCHITECTURES: dict[NetworkName, Architecture] = {
    "unet": Architecture("autoseg.networks.unet:UNet", _count_u_shaped),
    "resenc": Architecture("autoseg.networks.unet:UNet", _count_u_shaped),
    "attention-unet": Architecture("autoseg.networks.attention:AttentionUNet", _count_u_shaped, _attention),
    "uception": Architecture("autoseg.networks.uception:Uception", _count_u_shaped, lambda *_: {"dropout": 0.1}),
    "dual-path": Architecture("autoseg.networks.dual_path:DualPath", _count_dual_path, _dual_path),
    "triplanar": Architecture("autoseg.networks.triplanar:Triplanar", _count_triplanar, _triplanar),
}


def architecture(name: NetworkName) -> Architecture:
    if name not in ARCHITECTURES:
        raise unknown("network", name, ARCHITECTURES)
    return ARCHITECTURES[name]
