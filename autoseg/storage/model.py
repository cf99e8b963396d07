"""A trained fold on disk: model.json and weights.safetensors. Neither holds a case's name or a path."""

from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from autoseg.errors import AutosegError
from autoseg.networks.unet import UNet
from autoseg.plans.model import Model
from autoseg.storage.files import write_bytes

WEIGHTS = "weights.safetensors"


def build_network(model: Model) -> UNet:
    return UNet(model.configuration.network, len(model.preparation.channels), model.labels.outputs)


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(plain, metadata))


def load_network(model: Model, folder: Path) -> UNet:
    network = build_network(model)
    try:
        network.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise AutosegError(
            f"{folder / WEIGHTS} is missing, damaged or not the network of model.json "
            f"({str(error).splitlines()[0]}). Restore it, or remove {folder} and train the fold again."
        ) from error
    return network.eval()
