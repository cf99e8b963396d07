"""A U-Net with self-attention at its coarsest stages, and gates on its skips (Oktay et al. 2018)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.core.units import format_shape
from autoseg.networks.blocks import ConvStack, Sizes, convolution
from autoseg.networks.unet import UNet
from autoseg.plans.network import Network

_HEAD_WIDTH = 32


class SelfAttention(nn.Module):
    """Multi-head attention over a feature map. It has no position encoding, as the convolutions before give one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(2, width // _HEAD_WIDTH) if width % _HEAD_WIDTH == 0 else math.gcd(width, 2)
        self.norm, self.inward, self.outward = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gain = nn.Parameter(torch.zeros(width))  # so it starts as a plain U-Net

    def _parts(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns queries, keys and values, each (batch, head, position, feature)."""
        tokens = self.inward(self.norm(x.movedim(1, -1).flatten(1, -2)))
        return tokens.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self._parts(x)
        mixed = self.outward(functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))
        return x + (self.gain * mixed).to(x.dtype).unflatten(1, x.shape[2:]).movedim(-1, 1)

    def received(self, x: Tensor) -> Tensor:
        """Returns how much each position is attended to, as (batch, 1, *axes)."""
        queries, keys, _ = self._parts(x)
        weights = (queries @ keys.transpose(2, 3) / keys.shape[-1] ** 0.5).softmax(-1)
        return weights.mean((1, 2)).view(len(x), 1, *x.shape[2:])


class Gate(nn.Module):
    """Weighs each voxel of a skip connection from 0 to 1, given the features from the level below."""

    def __init__(self, width: int, ndim: int) -> None:
        super().__init__()
        self.of_below, self.of_skip = (convolution(ndim)(width, max(width // 2, 1), 1) for _ in range(2))
        self.score = convolution(ndim)(self.of_skip.out_channels, 1, 1)

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        return self.score(self.of_below(below).add_(self.of_skip(skip)).relu_()).sigmoid()


class GatedStack(ConvStack):
    def __init__(self, inputs: int, outputs: int, kernel: Sizes, stride: Sizes, count: int) -> None:
        super().__init__(inputs, outputs, kernel, stride, count)
        self.gate = Gate(outputs, len(kernel))

    def forward(self, *parts: Tensor) -> Tensor:
        below, skip = parts
        return super().forward(below, skip * self.gate(below, skip))


class AttentionUNet(UNet):
    def __init__(self, spec: Network, inputs: int, outputs: int) -> None:
        super().__init__(spec, inputs, outputs, GatedStack)
        stages = list(zip(self.encoder.stages, spec.features_per_stage, strict=True))
        for stage, width in stages[::-1][: spec.attention_stages]:
            stage.add_module("attention", SelfAttention(width))

    @torch.inference_mode()
    def attention_maps(self, x: Tensor) -> dict[str, Tensor]:
        """Returns the map of every gate and self-attention, as (batch, 1, *axes) at its own resolution."""
        maps: dict[str, Tensor] = {}

        def keep(module: nn.Module, given: tuple[Tensor, ...], result: Tensor) -> None:
            size = format_shape(result.shape[2:])
            if isinstance(module, SelfAttention):
                maps[f"self-attention at {size}"] = module.received(*given)
            else:
                maps[f"gate at {size}"] = result

        hooks = [part.register_forward_hook(keep) for part in self.modules() if isinstance(part, Gate | SelfAttention)]
        self(x)
        for hook in hooks:
            hook.remove()
        return maps
