"""Where a U-Net pools, and how large its kernels are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.plans.network import Network, NetworkName

_LEAST_EDGE = 4  # voxels along each axis of the coarsest feature map
_RESIDUAL_BLOCKS = (1, 3, 4, 6)
_MOST_POSITIONS = 1024  # that attend to each other
_DUAL_PATH = (8, 8, 8, 8, 12, 12, 16, 16), (16,) * 8, (30, 30, 40, 40, 40, 40, 50, 50)
_TRIPLANAR = (12, 8, 32), (16, 16, 48), (32, 16, 100)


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
        """The last of `features` and of `blocks` serves every deeper stage."""
        if name in ("dual-path", "triplanar"):
            return self._without_pooling(name, features[0])
        stages = range(len(self.strides))
        positions = np.prod(self.patch / np.cumprod(self.strides, axis=0), axis=1)
        return Network(
            name=name,
            features_per_stage=tuple(features[min(stage, len(features) - 1)] for stage in stages),
            kernel_sizes=self.kernels,
            strides=self.strides,
            blocks_per_stage=tuple(blocks[min(stage, len(blocks) - 1)] for stage in stages),
            decoder_convs_per_stage=(decoder,) * (len(stages) - 1),
            attention_stages=max(1, int((positions[-2:] <= _MOST_POSITIONS).sum())) * (name == "attention-unet"),
            dropout=0.1 * (name == "uception"),
        )

    def _without_pooling(self, name: NetworkName, width: int) -> Network:
        """Its papers' widths where a U-Net would start with 24 features or more, and narrower below."""
        ones, threes, level = (1,) * len(self.patch), (3,) * len(self.patch), min(width // 8, 3) - 1
        features = (_DUAL_PATH if name == "dual-path" else _TRIPLANAR)[level]
        kernels: tuple[tuple[int, ...], ...]
        strides: tuple[tuple[int, ...], ...]
        if name == "dual-path":
            context = tuple(np.prod(self.strides[:3], axis=0).tolist())
            kernels, strides = (self.kernels[0],) * 4 + (threes,) * 4, (ones,) * 7 + (context,)
        else:
            kernels, strides = ((5,) * len(ones), threes, ones), (ones,) * 3
        return Network(
            name=name,
            features_per_stage=features,
            kernel_sizes=kernels,
            strides=strides,
            blocks_per_stage=(1,) * len(features),
            decoder_convs_per_stage=(),
            dropout=0.5 * (name == "dual-path"),
        )

    def full_network(self, name: NetworkName) -> Network:
        """nnU-Net's."""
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
        kernels.append(1 + 2 * wide)
        strides.append(1 + pooled)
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
