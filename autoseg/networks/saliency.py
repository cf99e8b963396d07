"""The recurrent saliency network (Yu et al., CVPR 2018): for each view, a coarse and a fine 2D U-Net."""

from collections.abc import Callable
from functools import cache, partial

from torch import Tensor, nn

from autoseg.networks.backbone import backbone
from autoseg.plans.handover import VIEWS
from autoseg.plans.network import Network

_HIDDEN = 4
_DAMPING = 25  # the last convolution's taps: undamped, the recipes' rates would swing the gain by 1 in a step


class Refiner(nn.Module):
    """A U-Net that sees the image times a learnt transform of the probabilities, which are the last channel."""

    def __init__(self, unet: Callable[[], nn.Module], inputs: int) -> None:
        super().__init__()
        last = nn.Conv2d(_HIDDEN, inputs, 5, padding=2)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)  # so the image starts unchanged
        self.transform = nn.Sequential(nn.Conv2d(1, _HIDDEN, 3, padding=1), nn.ReLU(), last)
        self.unet = unet()

    def forward(self, x: Tensor, levels: int = 1) -> list[Tensor]:
        gain = 1 + self.transform(x[:, -1:]) / _DAMPING
        return self.unet(x[:, :-1] * gain, levels)


class SaliencyNetwork(nn.Module):
    """Its parts are called by view. They all give two logits: background and the label."""

    def __init__(self, spec: Network, inputs: int, *, shared: bool) -> None:
        """If `shared`, all the parts have one U-Net, and the fine ones one transform."""
        super().__init__()
        unet = partial(backbone, spec, inputs, 2)
        make_unet: Callable[[], nn.Module] = cache(unet) if shared else unet
        refiner = partial(Refiner, make_unet, inputs)
        make_refiner: Callable[[], nn.Module] = cache(refiner) if shared else refiner
        self.coarse = nn.ModuleList(make_unet() for _ in VIEWS)
        self.fine = nn.ModuleList(make_refiner() for _ in VIEWS)
