"""The dual-path network of Kandil et al. (2018), after DeepMedic (Kamnitsas et al. 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.networks.architectures import DENSE_PER_FEATURE
from autoseg.networks.backbone import Backbone
from autoseg.networks.blocks import average_pool, convolution, normalised
from autoseg.plans.network import Network


class DualPath(Backbone):
    """Two stacks of convolutions that never pool. One sees the patch as it is, and the other subsampled."""

    def __init__(self, spec: Network, inputs: int, outputs: int) -> None:
        super().__init__()
        ndim, widths, self._stride = spec.ndim, spec.features_per_stage, spec.total_stride

        def layer(before: int, after: int, kernel: tuple[int, ...]) -> nn.Module:
            conv = convolution(ndim)(before, after, kernel, padding=[size // 2 for size in kernel], bias=False)
            return normalised(conv, after, ndim, nn.PReLU(after))

        self.detail, self.context = (
            nn.Sequential(*map(layer, (inputs, *widths), widths, spec.kernel_sizes)) for _ in range(2)
        )
        dense, ones = DENSE_PER_FEATURE * widths[-1], (1,) * ndim
        # Of whole feature maps, since neighbouring voxels would stand in for single ones.
        dropout = getattr(nn, f"Dropout{ndim}d")(spec.dropout)
        self.dense = nn.Sequential(layer(2 * widths[-1], dense, ones), dropout, layer(dense, dense, ones), dropout)
        self.seg_layers = convolution(ndim)(dense, outputs, 1)

    def first_kernels(self) -> list[str]:
        return ["detail.0.0.weight", "context.0.0.weight"]

    def forward(self, x: Tensor, levels: int = 1) -> list[Tensor]:
        context = functional.interpolate(self.context(average_pool(x, self._stride)), x.shape[2:])
        return [self.seg_layers(self.dense(torch.cat([self.detail(x), context], 1)))]
