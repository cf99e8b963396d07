"""ImageNet's networks from torchvision, and their weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
import torchvision
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from autoseg.cells.model import BackboneName
from autoseg.core.errors import AutosegError
from autoseg.core.files import check_unpacked_size, file_digest

_HUB = {"resnet50": "timm/resnet50.a1_in1k", "vgg16": "timm/vgg16.tv_in1k"}
_TIMM_DENSE = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3"}  # VGG's, stored as convolutions
HEADS = {"resnet50": "fc", "vgg16": "classifier.6", "alexnet": "classifier.6"}
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def build(name: BackboneName, classes: int) -> nn.Module:
    return torchvision.models.get_model(name, weights=None, num_classes=classes)


def as_batch(images: np.ndarray, device: str) -> Tensor:
    """Returns 8-bit images of (batch, row, column, RGB) as (batch, RGB, row, column) in 0..1."""
    return torch.from_numpy(images).to(device).movedim(-1, 1) / 255


def normalised(images: Tensor) -> Tensor:
    """Returns images of (batch, RGB, row, column) in 0..1, normalised as ImageNet's networks take them."""
    return (images - images.new_tensor(_MEAN)[:, None, None]) / images.new_tensor(_DEVIATION)[:, None, None]


def _imagenet_weights(name: BackboneName) -> dict[str, Tensor]:
    """Returns ImageNet's weights, which are fetched once and then taken from the hub's or torch's cache."""
    try:
        if name in _HUB:
            return safetensors.torch.load_file(hf_hub_download(_HUB[name], "model.safetensors"))
        weights: Any = torchvision.models.get_model_weights(name)
        return weights.IMAGENET1K_V1.get_state_dict(check_hash=True, weights_only=True)
    except Exception as error:  # each library has errors of its own for the network, the cache and the file
        raise AutosegError(
            f"ImageNet's weights for {name} cannot be fetched ({str(error).strip().splitlines()[0]}). "
            "Check the connection, or give a file of them with --weights."
        ) from error


def _read_weights(path: Path) -> dict[str, Tensor]:
    """Reads a safetensors file, or a state dict that torch saved."""
    check_unpacked_size(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged pickle raises nearly anything
        raise AutosegError(f"{path} is damaged, or holds more than weights. Save the state dict alone.") from error


def _with_torchvision_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    for theirs, ours in _TIMM_DENSE.items():
        if {f"{theirs}.weight", f"{theirs}.bias"} <= weights.keys():
            weights[f"{ours}.weight"] = weights.pop(f"{theirs}.weight").flatten(1)
            weights[f"{ours}.bias"] = weights.pop(f"{theirs}.bias")
    return weights


@dataclass(frozen=True)
class PretrainedWeights:
    """The weights that a backbone starts from. `key` is a classifier's `start`."""

    backbone: BackboneName
    key: str
    tensors: dict[str, Tensor]
    source: object

    @staticmethod
    def of(name: BackboneName, weights: Path | Literal["random"] | None) -> "PretrainedWeights":
        if weights == "random":
            return PretrainedWeights(name, "random", {}, "")
        tensors = _with_torchvision_names(_read_weights(weights) if weights else _imagenet_weights(name))
        key = file_digest(weights) if weights else "imagenet"
        return PretrainedWeights(name, key, tensors, weights or "The download")

    def load_into(self, network: nn.Module) -> None:
        """Loads all weights but the head's. A missing one is an error, not left random."""
        wanted = {
            key: tensor.shape
            for key, tensor in network.state_dict().items()
            if not key.startswith(f"{HEADS[self.backbone]}.") and not key.endswith("num_batches_tracked")
        }
        if odd := [key for key, shape in wanted.items() if getattr(self.tensors.get(key), "shape", None) != shape]:
            raise AutosegError(
                f"{self.source} does not hold torchvision's {self.backbone}: it lacks {odd[0]}. "
                "Give that network's weights."
            )
        network.load_state_dict({key: self.tensors[key] for key in wanted}, strict=False)
