"""ImageNet's networks from torchvision, and their weights."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torchvision
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from autoseg.cells.model import BackboneName
from autoseg.core.errors import AutosegError
from autoseg.core.files import check_unpacked_size

_HUB = {"resnet50": "timm/resnet50.a1_in1k"}
HEADS = {"resnet50": "fc", "vgg16": "classifier.6", "alexnet": "classifier.6"}
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def build(name: BackboneName, classes: int) -> nn.Module:
    return torchvision.models.get_model(name, weights=None, num_classes=classes)


def normalised(images: Tensor) -> Tensor:
    """Returns images of (batch, RGB, row, column) in 0..1, normalised as ImageNet's networks take them."""
    return (images - images.new_tensor(_MEAN)[:, None, None]) / images.new_tensor(_DEVIATION)[:, None, None]


def imagenet_weights(name: BackboneName) -> dict[str, Tensor]:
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


def read_weights(path: Path) -> dict[str, Tensor]:
    """Reads a safetensors file, or a state dict that torch saved."""
    check_unpacked_size(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged pickle raises nearly anything
        raise AutosegError(f"{path} is damaged, or holds more than weights. Save the state dict alone.") from error


def start_from(network: nn.Module, name: BackboneName, weights: dict[str, Tensor], source: object) -> None:
    """Loads all weights but the head's, which start at zero. A missing one is an error, not left random."""
    body = {key: tensor for key, tensor in network.state_dict().items() if not key.startswith(f"{HEADS[name]}.")}
    wanted = {key: tensor.shape for key, tensor in body.items() if not key.endswith("num_batches_tracked")}
    if odd := [key for key, shape in wanted.items() if getattr(weights.get(key), "shape", None) != shape]:
        raise AutosegError(
            f"{source} does not hold torchvision's {name}: it lacks {odd[0]}. Give that network's weights."
        )
    network.load_state_dict({key: weights[key] for key in wanted}, strict=False)
    for parameter in network.get_submodule(HEADS[name]).parameters():
        nn.init.zeros_(parameter)
    if name != "resnet50":  # its first dense layer has most of the weights, and a few cells cannot improve it
        dense = [layer for layer in network.get_submodule("classifier").children() if isinstance(layer, nn.Linear)]
        dense[0].requires_grad_(False)
