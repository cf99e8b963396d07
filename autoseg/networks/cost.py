"""What a network costs, counted from its plan without building it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autoseg.plans.configuration import Network

# Norm, activation and their trips through memory take about as long, per value, as this many operations.
_WORK_PER_VALUE = 100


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


def cost_of(network: Network, patch: Sequence[int], inputs: int, outputs: int) -> Cost:
    layers: list[tuple[int, int, int]] = []  # voxels, weights per output, outputs
    values = 0
    voxels, previous = math.prod(patch), inputs
    decoder_convs = (*reversed(network.decoder_convs_per_stage), 0)
    for level, width in enumerate(network.features_per_stage):
        taps, pooling = math.prod(network.kernel_sizes[level]), math.prod(network.strides[level])
        voxels //= pooling
        convs = network.blocks_per_stage[level]
        if network.name == "resenc":
            convs = 2 * convs + (level == 0)  # the stem
            if level and previous != width:
                layers.append((voxels, previous, width))
            elif level:
                values += voxels * width  # a shortcut that only pools
        layers += [(voxels, taps * previous, width)] + [(voxels, taps * width, width)] * (convs - 1)
        if convs := decoder_convs[level]:
            upward = math.prod(network.strides[level + 1])
            layers.append((voxels // upward, network.features_per_stage[level + 1], upward * width))
            layers += [(voxels, taps * 2 * width, width)] + [(voxels, taps * width, width)] * (convs - 1)
        previous = width
    layers.append((math.prod(patch), network.features_per_stage[0], outputs))
    return Cost(
        flops=sum(2 * voxels * fan_in * width for voxels, fan_in, width in layers),
        values=values + sum(voxels * width for voxels, _, width in layers),
        parameters=sum(fan_in * width for _, fan_in, width in layers),
        layers=len(layers),
    )
