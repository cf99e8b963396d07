"""The table of networks. It imports no torch, so that `plan` starts at once. docs/adding-networks.md adds a row."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from autoseg.core.errors import unknown
from autoseg.networks import layers
from autoseg.plans.network import Network, NetworkName, Sizes

_MOST_POSITIONS = 1024  # that attend to each other
_DUAL_PATH_WIDTHS = (8, 8, 8, 8, 12, 12, 16, 16), (16,) * 8, (30, 30, 40, 40, 40, 40, 50, 50)
_TRIPLANAR_WIDTHS = (12, 8, 32), (16, 16, 48), (32, 16, 100)


@dataclass(frozen=True)
class Architecture:
    backbone: str  # the import path of its Backbone
    count: Callable[[Network, int, int, int], layers.Count]  # from the spec, the patch's voxels, inputs and outputs
    changes: Callable[[Network, Sizes], dict[str, object]] = lambda unet, patch: {}  # to the planned U-Net's spec


def _attention(unet: Network, patch: Sizes) -> dict[str, object]:
    coarsest = math.prod(patch) / math.prod(unet.total_stride)
    return {"attention_stages": 2 if coarsest * math.prod(unet.strides[-1]) <= _MOST_POSITIONS else 1}


def _without_decoder(unet: Network, widths: tuple[Sizes, ...]) -> dict[str, object]:
    """Takes the paper's widths where a U-Net would start with 24 features or more, and narrower ones below."""
    features = widths[min(unet.features_per_stage[0] // 8, 3) - 1]
    return {"features_per_stage": features, "blocks_per_stage": (1,) * len(features), "decoder_convs_per_stage": ()}


def _dual_path(unet: Network, patch: Sizes) -> dict[str, object]:
    context = tuple(map(math.prod, zip(*unet.strides[:3], strict=True)))
    kernels, strides = (unet.kernel_sizes[0],) * 4 + ((3,) * unet.ndim,) * 4, (unet.strides[0],) * 7 + (context,)
    return _without_decoder(unet, _DUAL_PATH_WIDTHS) | {"kernel_sizes": kernels, "strides": strides, "dropout": 0.5}


def _triplanar(unet: Network, patch: Sizes) -> dict[str, object]:
    kernels = tuple((size,) * unet.ndim for size in (5, 3, 1))
    return _without_decoder(unet, _TRIPLANAR_WIDTHS) | {"kernel_sizes": kernels, "strides": (unet.strides[0],) * 3}


ARCHITECTURES: dict[NetworkName, Architecture] = {
    "unet": Architecture("autoseg.networks.unet:UNet", layers.u_shaped),
    "resenc": Architecture("autoseg.networks.unet:UNet", layers.u_shaped),
    "attention-unet": Architecture("autoseg.networks.attention:AttentionUNet", layers.u_shaped, _attention),
    "uception": Architecture("autoseg.networks.uception:Uception", layers.u_shaped, lambda *_: {"dropout": 0.1}),
    "dual-path": Architecture("autoseg.networks.dual_path:DualPath", layers.dual_path, _dual_path),
    "triplanar": Architecture("autoseg.networks.triplanar:Triplanar", layers.triplanar, _triplanar),
}


def architecture(name: NetworkName) -> Architecture:
    if name not in ARCHITECTURES:
        raise unknown("network", name, ARCHITECTURES)
    return ARCHITECTURES[name]
