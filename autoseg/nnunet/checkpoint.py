"""nnU-Net's checkpoints: pickles, of which only tensors and plain values are ever built."""

import re
from pathlib import Path
from typing import Any

import torch
from pydantic import AliasPath, BaseModel, Field
from torch import Tensor

from autoseg.core.errors import AutosegError, unreadable
from autoseg.core.files import check_unpacked_size, validate
from autoseg.networks.backbone import Backbone, backbone
from autoseg.plans.model import ModelSpec

# Each convolution and norm is listed again under `all_modules`, and the whole encoder under the decoder.
_ALIAS = re.compile(r"^decoder\.encoder\.|\.all_modules\.")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


class _Ignored:
    """Stands in for numpy's scalars and their types. They are in the training log, which prediction does not need."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_NUMPY_NAMES = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")


class Checkpoint(BaseModel, arbitrary_types_allowed=True):
    path: Path
    trainer: str = Field(validation_alias="trainer_name")
    configuration: str = Field(validation_alias=AliasPath("init_args", "configuration"))
    mirror_axes: tuple[int, ...] | None = Field(None, validation_alias="inference_allowed_mirroring_axes")
    network_weights: dict[str, Tensor]

    def network(self, model: ModelSpec) -> Backbone:
        network = backbone(model.configuration.network, model.inputs, model.labels.outputs)
        wanted = network.state_dict()
        # Without `conv_bias` a network has biases only in its norms and outputs.
        biases = [name for name in wanted if re.search(r"(\.conv|\.transpconvs\.\d+)\.bias$", name)]
        weights = {name: torch.zeros_like(wanted[name]) for name in biases}
        stored = {_WRAPPERS.sub("", name): tensor for name, tensor in self.network_weights.items()}
        weights |= {name: tensor for name, tensor in stored.items() if not _ALIAS.search(name)}
        shapes = [{name: tensor.shape for name, tensor in tensors.items()} for tensors in (weights, wanted)]
        if odd := sorted(shapes[0].items() ^ shapes[1].items()):
            raise AutosegError(
                f"{self.path} is from the trainer {self.trainer}, whose network autoseg cannot build: its weights "
                f"differ from the U-Net of plans.json and dataset.json, first in {odd[0][0]}. Run it with nnU-Net."
            )
        for name in biases:  # which our convolutions never add, and batch norm would not remove
            if (mean := name.replace(".conv.bias", ".norm.running_mean")) != name and mean in weights:
                weights[mean], weights[name] = weights[mean] - weights[name], torch.zeros_like(weights[name])
        network.load_state_dict(weights)
        return network.eval()


def read_checkpoint(path: Path) -> Checkpoint:
    check_unpacked_size(path)
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in _NUMPY_NAMES]):
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise unreadable(path, error) from error
    except Exception as error:  # a damaged pickle raises nearly anything
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise AutosegError(
                f"{path} holds a {named[1]}, and loading that could run code. Save it with its weights and plain "
                "values alone, or run it with nnU-Net."
            ) from error
        raise AutosegError(f"{path} is cut short, damaged or no checkpoint of nnU-Net v2. Copy it again.") from error
    return validate(loaded | {"path": path} if isinstance(loaded, dict) else loaded, Checkpoint, path)
