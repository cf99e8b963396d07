"""An image's features: the mean responses of a frozen network at three depths, and the cell's sizes."""

import threading
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

from autoseg.cells.backbones import as_batch, build, normalised
from autoseg.cells.images import read_image
from autoseg.cells.model import BackboneName, Classifier
from autoseg.cells.nucleus import NUCLEUS, measure_cell, segment_cell
from autoseg.cells.windows import frozen_inputs
from autoseg.core.errors import AutosegError
from autoseg.runtime.devices import Runtime

# The last layers at strides of about 4, 8 and 16, with their channels. Deeper ones tell objects, not textures.
STAGES = {
    "resnet50": {"layer1": 256, "layer2": 512, "layer3": 1024},
    "vgg16": {"features.15": 256, "features.22": 512, "features.29": 512},
    "alexnet": {"features.1": 64, "features.4": 192, "features.11": 256},
}
_MEASURES = "nucleus_area", "long_axis", "short_axis", "cell_area", "nucleus_to_cell"


def block_widths(name: BackboneName) -> list[int]:
    """Returns how many features each depth gives, and last how many sizes there are."""
    return [*STAGES[name].values(), len(_MEASURES) + 2]


def trunk_of(name: BackboneName) -> nn.Module:
    """Returns the network up to its third stage, with weights of zero, to be loaded."""
    with torch.device("meta"):  # drawing VGG's dense layers at random would take seconds
        trunk = create_feature_extractor(build(name, 2), list(STAGES[name]))
    for tensor in trunk.to_empty(device="cpu").state_dict().values():
        tensor.zero_()
    return trunk.eval()


class FeatureExtractor:
    """Stored classifiers rely on these features, and so on `segment_cell`. A change needs a new format version."""

    def __init__(self, trunk: nn.Module, model: Classifier, runtime: Runtime) -> None:
        runtime.place(trunk)
        self._trunk, self._model, self._runtime = trunk, model, runtime
        self._turn = threading.Lock()  # threads prepare their images side by side, but the network uses every core

    def __call__(self, path: Path) -> np.ndarray:
        """Returns the image's features. The cell's sizes are NaN if no nucleus is found."""
        mask = segment_cell(rgb := read_image(path))
        views, measures = frozen_inputs(rgb, mask == NUCLEUS, self._model), measure_cell(mask, 1)
        with self._turn, torch.inference_mode():
            batch = normalised(as_batch(views, self._runtime.kind))
            stages = self._runtime.run(lambda images, _: list(self._trunk(images).values()), batch)
            responses = torch.cat([stage.mean((0, 2, 3)) for stage in stages]).cpu().numpy()
        if not np.isfinite(responses).all():
            raise AutosegError(f"The network's output for {path} is not finite. Its weights may be damaged.")
        sizes = [*(measures[name] or np.nan for name in _MEASURES), *sorted(mask.shape)]
        return np.concatenate([np.sqrt(responses), np.log(sizes)], dtype=np.float32)  # both even out long tails
