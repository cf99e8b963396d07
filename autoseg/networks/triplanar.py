"""The triplanar network of Phellan et al. (2017), run fully convolutionally."""

import torch
from torch import Tensor, nn

from autoseg.networks.architectures import DENSE_TAPS
from autoseg.networks.backbone import Backbone
from autoseg.networks.blocks import normalised
from autoseg.plans.handover import VIEWS
from autoseg.plans.network import Network

_DILATIONS = 1, 3, 6  # in place of pooling: each voxel is labelled from the 29x29 around it


class Triplanar(Backbone):
    """For each view two convolutions and two dense layers, on its slices. In 2D there is one view."""

    def __init__(self, spec: Network, inputs: int, outputs: int) -> None:
        super().__init__()
        widths, sizes = spec.features_per_stage, (*(kernel[-1] for kernel in spec.kernel_sizes[:2]), DENSE_TAPS)

        def layer(before: int, after: int, size: int, dilation: int) -> nn.Module:
            conv = nn.Conv2d(before, after, size, 1, (size - 1) * dilation // 2, dilation, bias=False)
            return normalised(conv, after, 2, nn.ReLU(inplace=True))

        views = VIEWS if spec.ndim == 3 else VIEWS[:1]
        self.views = nn.ModuleList(
            nn.Sequential(*map(layer, (inputs, *widths), widths, sizes, _DILATIONS)) for _ in views
        )
        self.seg_layers = nn.ModuleList(nn.Conv2d(widths[-1], outputs, 1) for _ in views)

    def first_kernels(self) -> list[str]:
        return [f"views.{view}.0.0.weight" for view in range(len(self.views))]

    def forward(self, x: Tensor, levels: int = 1) -> list[Tensor]:
        """Returns the mean of the views' logits, which is the geometric mean of their probabilities."""
        if x.ndim == 4:
            return [self.seg_layers[0](self.views[0](x))]
        maps = []
        for view, layers, head in zip(VIEWS, self.views, self.seg_layers, strict=True):
            slices = x.movedim(view + 2, 1)
            maps.append(head(layers(slices.flatten(0, 1))).unflatten(0, slices.shape[:2]).movedim(1, view + 2))
        return [torch.stack(maps).mean(0)]
