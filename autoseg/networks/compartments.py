"""Two networks as one, each serving one side of a level in the scan."""

import torch
from torch import Tensor, nn

from autoseg.networks.backbone import backbone
from autoseg.plans.network import Network


class Compartments(nn.Module):
    """A network for each side of a level. The last channel is -1 below it, 1 above, and 0 beyond the scan."""

    def __init__(self, spec: Network, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lower, self.upper = (backbone(spec, inputs - 1, outputs) for _ in range(2))

    def forward(self, x: Tensor, levels: int = 1) -> list[Tensor]:
        image, side = x[:, :-1].clone(), x[:, -1:]
        # Learning that one network is enough would stall a GPU at every training step.
        may_ask = not torch.compiler.is_exporting() and (x.is_cpu or not self.training)
        if may_ask and not (side.min() < 0 < side.max()):
            return (self.upper if side.max() > 0 else self.lower)(image, levels)
        pairs = zip(self.lower(image, levels), self.upper(image, levels), strict=True)
        return [torch.where(nn.functional.interpolate(side, low.shape[2:]) > 0, up, low) for low, up in pairs]
