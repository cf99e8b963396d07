"""The layers of each architecture, listed from its spec without building it."""

import math
from collections.abc import Sequence

from autoseg.plans.network import Network

DENSE_PER_FEATURE = 3  # the width of dual-path's dense layers, to that of its paths
DENSE_TAPS = 4  # triplanar's first dense layer sees so many places along each axis

Layer = tuple[int, int, int]  # voxels, weights per output, and outputs
Count = tuple[list[Layer], int, int]  # the layers, and the operations and values beside theirs


def dual_path(network: Network, voxels: int, inputs: int, outputs: int) -> Count:
    widths, dense = network.features_per_stage, DENSE_PER_FEATURE * network.features_per_stage[-1]
    path = list(zip(map(math.prod, network.kernel_sizes), (inputs, *widths), widths, strict=False))
    sizes = voxels, voxels // math.prod(network.total_stride)
    layers = [(size, taps * before, after) for size in sizes for taps, before, after in path]
    return [*layers, (voxels, 2 * widths[-1], dense), (voxels, dense, dense), (voxels, dense, outputs)], 0, 0


def triplanar(network: Network, voxels: int, inputs: int, outputs: int) -> Count:
    widths, sizes = network.features_per_stage, (*(kernel[-1] for kernel in network.kernel_sizes[:2]), DENSE_TAPS, 1)
    view = zip(sizes, (inputs, *widths), (*widths, outputs), strict=True)
    return [(voxels, size**2 * before, after) for size, before, after in view] * (3 if network.ndim == 3 else 1), 0, 0


def u_shaped(network: Network, voxels: int, previous: int, outputs: int) -> Count:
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
            layers += _stack(network, voxels, kernel, 2 * width, width, convs)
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
