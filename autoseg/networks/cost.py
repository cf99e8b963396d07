"""What a network costs, counted from its plan without building it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autoseg.networks.architectures import architecture
from autoseg.plans.network import Network

# Norm, activation and their trips through memory take about as long, per value, as this many operations.
_WORK_PER_VALUE = 100


@dataclass(frozen=True)
class Cost:
    """The cost of one patch's forward pass. `values`, the feature maps' voxels, is nnU-Net's measure of memory."""

    flops: int
    values: int
    parameters: int
    layers: int

    @property
    def work(self) -> int:
        """Operations, with memory traffic counted in: the unit of a device's measured speed."""
        return self.flops + _WORK_PER_VALUE * self.values


def cost_of(network: Network, patch: Sequence[int], inputs: int, outputs: int) -> Cost:
    layers, flops, values = architecture(network.name).count(network, math.prod(patch), inputs, outputs)
    return Cost(
        flops=flops + sum(2 * voxels * fan_in * width for voxels, fan_in, width in layers),
        values=values + sum(voxels * width for voxels, _, width in layers),
        parameters=sum(fan_in * width for _, fan_in, width in layers),
        layers=len(layers),
    )
