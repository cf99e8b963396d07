"""Where a U-Net pools, and how large its kernels are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.networks.architectures import architecture
from autoseg.plans.network import Network, NetworkName

_LEAST_EDGE = 4  # voxels along each axis of the coarsest feature map
_RESIDUAL_BLOCKS = (1, 3, 4, 6)


@dataclass(frozen=True)
class Topology:
    """`patch` is padded to a multiple of `total_stride`."""

    patch: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]
    kernels: tuple[tuple[int, ...], ...]

    @property
    def total_stride(self) -> np.ndarray:
        return np.prod(self.strides, axis=0)

    def cut_to(self, stages: int) -> "Topology":
        return Topology(self.patch, self.strides[:stages], self.kernels[:stages])

    def network(self, name: NetworkName, features: Sequence[int], blocks: Sequence[int], decoder: int) -> Network:
        """Returns a U-Net as `name` changes it. The last of `features` and `blocks` serves deeper stages."""
        stages = range(len(self.strides))
        unet = Network(
            name="unet",
            features_per_stage=tuple(features[min(stage, len(features) - 1)] for stage in stages),
            kernel_sizes=self.kernels,
            strides=self.strides,
            blocks_per_stage=tuple(blocks[min(stage, len(blocks) - 1)] for stage in stages),
            decoder_convs_per_stage=(decoder,) * (len(stages) - 1),
        )
        return unet.replace(name=name, **architecture(name).changes(unet, self.patch))

    def full_network(self, name: NetworkName) -> Network:
        """Returns the network at nnU-Net's widths and depths."""
        features = (32, 64, 128, 256, 320 if len(self.patch) == 3 else 512)
        return self.network(name, features, *((_RESIDUAL_BLOCKS, 1) if name == "resenc" else ((2,), 2)))


def topology_for(spacing: Iterable[float], patch: Iterable[float]) -> Topology:
    """Pools the finest axes first, until voxels are near cubes, and on until the feature maps are small."""
    step, wanted = np.array(list(spacing), float), np.array(list(patch), float)
    size = wanted
    strides, kernels = [np.ones(len(step), int)], []
    wide = np.zeros(len(step), bool)
    while (long := size >= 2 * _LEAST_EDGE).any():
        pooled = long & (step / step[long].min() < 2)
        if pooled.sum() == 1 and size[pooled][0] < 3 * _LEAST_EDGE:
            break
        wide = wide | (step / step.min() < 2)
        kernels.append(np.where(wide, 3, 1))
        strides.append(np.where(pooled, 2, 1))
        step, size = step * strides[-1], np.where(pooled, np.ceil(size / 2), size)
    if len(strides) == 1:  # a U-Net needs two stages, which a tiny image gets by padding
        wanted[step.argmin()] = 3 * _LEAST_EDGE
        return topology_for(step, wanted)
    kernels.append(np.full(len(step), 3))
    total = np.prod(strides, axis=0)
    return Topology(
        patch=tuple((np.ceil(wanted / total) * total).astype(int).tolist()),
        strides=tuple(tuple(stride.tolist()) for stride in strides),
        kernels=tuple(tuple(kernel.tolist()) for kernel in kernels),
    )
