"""A trained fold on disk: model.json and weights.safetensors. Neither holds a case's name or a path."""

from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from autoseg.core.errors import AutosegError
from autoseg.core.files import write_bytes
from autoseg.networks.catalogue import build_network
from autoseg.plans.model import TrainingSpec
from autoseg.storage.workspace import Run


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Stores copies, since safetensors refuses a tensor that has several names."""
    plain = {name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()}
    write_bytes(path, safetensors.torch.save(plain, metadata))


def load_network(model: TrainingSpec, run: Run) -> nn.Module:
    return load_weights(build_network(model), run)


def load_weights(network: nn.Module, run: Run) -> nn.Module:
    try:
        network.load_state_dict(safetensors.torch.load_file(run.weights_file))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise AutosegError(
            f"{run.weights_file} is missing, damaged or not the network of model.json "
            f"({str(error).splitlines()[0]}). Restore it, or remove {run.folder} and train the fold again."
        ) from error
    return network.eval()
