"""The plain and the residual-encoder U-Net, in 2D and 3D. Weights have nnU-Net's names and shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autoseg.networks.backbone import Backbone
from autoseg.networks.blocks import ConvStack, ResidualStack, convolution
from autoseg.networks.convolution import project, upsample
from autoseg.plans.network import Network


class Encoder(nn.Module):
    def __init__(self, spec: Network, inputs: int) -> None:
        super().__init__()
        residual = spec.name == "resenc"
        first = spec.features_per_stage[0]
        self.stem = ConvStack(inputs, first, spec.kernel_sizes[0], [1] * spec.ndim, 1) if residual else None
        stages = spec.encoder_stages(first if residual else inputs)
        self.stages = nn.ModuleList(
            ResidualStack(*stage) if residual else nn.Sequential(ConvStack(*stage)) for stage in stages
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        if self.stem is not None:
            x = self.stem(x)
        return [x := stage(x) for stage in self.stages]


class Decoder(nn.Module):
    """Its lists run from the coarsest level to the finest."""

    def __init__(self, spec: Network, outputs: int, stack: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.stages, self.transpconvs, self.seg_layers = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self.adds_skips = spec.skips == "added"
        levels = reversed(range(len(spec.strides) - 1))
        for level, count in zip(levels, spec.decoder_convs_per_stage, strict=True):
            width, below = spec.features_per_stage[level : level + 2]
            stride, inputs = spec.strides[level + 1], spec.decoder_inputs(level)
            self.transpconvs.append(getattr(nn, f"ConvTranspose{spec.ndim}d")(below, width, stride, stride))
            self.stages.append(stack(inputs, width, spec.kernel_sizes[level], [1] * spec.ndim, count))
            self.seg_layers.append(convolution(spec.ndim)(width, outputs, 1))

    def forward(self, skips: list[Tensor], levels: int) -> list[Tensor]:
        x = skips.pop()
        logits = []
        for up, stage, head in zip(self.transpconvs, self.stages, self.seg_layers, strict=True):
            x = stage(upsample(x, up) + skips.pop()) if self.adds_skips else stage(upsample(x, up), skips.pop())
            if len(skips) < levels:
                logits.append(project(x, head))
        return logits[::-1]

    def concatenating_kernels(self) -> list[Tensor]:
        """Returns each stage's first kernel, as the one that gives the same from concatenated skips."""
        stages: Any = self.stages
        kernels = [stage.convs[0].conv.weight.detach() for stage in stages]
        return [torch.cat([kernel, kernel], 1) for kernel in kernels] if self.adds_skips else kernels


class UNet(Backbone):
    def __init__(self, spec: Network, inputs: int, outputs: int, stack: Callable[..., nn.Module] = ConvStack) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(spec, inputs), Decoder(spec, outputs, stack)
        self.norm = spec.norm

    def forward(self, x: Tensor, levels: int = 1) -> list[Tensor]:
        """Returns logits (batch, output, *patch) at the `levels` finest resolutions, finest first."""
        return self.decoder(self.encoder(x), levels)
