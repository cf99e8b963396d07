"""What a network costs, counted from its plan without building it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autoseg.plans.network import Network

# Norm, activation and their trips through memory take about as long, per value, as this many operations.
_WORK_PER_VALUE = 100
DENSE_PER_FEATURE = 3  # the width of dual-path's dense layers, to that of its paths
DENSE_TAPS = 4  # triplanar's first dense layer sees so many places along each axis


@dataclass(frozen=True)
class Cost:
    """Of one patch, forward. `values` counts the feature maps' voxels, which is nnU-Net's measure of memory."""

    flops: int
    values: int
    parameters: int
    layers: int

    @property
    def work(self) -> int:
        """Operations, with memory traffic counted in: the unit of a device's measured speed."""
        return self.flops + _WORK_PER_VALUE * self.values


Layer = tuple[int, int, int]  # voxels, weights per output, and outputs


def cost_of(network: Network, patch: Sequence[int], inputs: int, outputs: int) -> Cost:
    voxels, widths = math.prod(patch), network.features_per_stage
    taps, flops, values = [math.prod(kernel) for kernel in network.kernel_sizes], 0, 0
    if network.name == "dual-path":
        path = list(zip(map(math.prod, zip(taps, (inputs, *widths), strict=False)), widths, strict=True))
        layers = [(size, *layer) for size in (voxels, voxels // math.prod(network.total_stride)) for layer in path]
        dense = DENSE_PER_FEATURE * widths[-1]
        layers += [(voxels, 2 * widths[-1], dense), (voxels, dense, dense), (voxels, dense, outputs)]
    elif network.name == "triplanar":
        sizes = (*(kernel[-1] for kernel in network.kernel_sizes[:2]), DENSE_TAPS, 1)
        view = zip(sizes, (inputs, *widths), (*widths, outputs), strict=True)
        layers = [(voxels, size**2 * before, after) for size, before, after in view] * (3 if network.ndim == 3 else 1)
    else:
        layers, flops, values = _u_shaped(network, voxels, inputs)
        layers.append((voxels, widths[0], outputs))
    return Cost(
        flops=flops + sum(2 * voxels * fan_in * width for voxels, fan_in, width in layers),
        values=values + sum(voxels * width for voxels, _, width in layers),
        parameters=sum(fan_in * width for _, fan_in, width in layers),
        layers=len(layers),
    )


def _u_shaped(network: Network, voxels: int, previous: int) -> tuple[list[Layer], int, int]:
    """Its layers, and the operations and values beside theirs."""
    layers: list[Layer] = []
    flops, values, widths = 0, 0, network.features_per_stage
    decoder_convs = (*reversed(network.decoder_convs_per_stage), 0)
    for level, width in enumerate(widths):
        kernel, voxels = network.kernel_sizes[level], voxels // math.prod(network.strides[level])
        convs = network.blocks_per_stage[level]
        if network.name == "resenc":
            convs = 2 * convs + (level == 0)  # the stem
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
    quarter, wider = max(width // 4, 1), math.prod(size + 2 * (size > 1) for size in kernel)
    branches = [(voxels, taps * (width - 2 * quarter), width - 2 * quarter), (voxels, wider * quarter, quarter)]
    return [layer for before in befores for layer in ((voxels, before, width), *branches)]
