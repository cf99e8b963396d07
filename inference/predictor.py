"""Networks of one plan, as a function from a scan to its mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from autoseg.errors import AutosegError
from autoseg.images.preprocessing import preprocess
from autoseg.images.volume import Volume
from autoseg.inference.window import sliding_window
from autoseg.networks.cost import cost_of
from autoseg.networks.devices import Runtime
from autoseg.plans.model import Model
from autoseg.plans.preparation import FAT_HU

# Feature-map values in a batch of tiles: what stays near a CPU's caches, and what fills a GPU.
_BATCH_VALUES = {"cpu": 2e7, "mps": 1e8, "cuda": 5e8}


@dataclass(frozen=True)
class Predictor:
    """The networks, already placed on the runtime's device, are averaged as an ensemble."""

    model: Model
    networks: Sequence[nn.Module]
    runtime: Runtime
    mirror: bool = True

    @property
    def batch_size(self) -> int:
        configuration = self.model.configuration
        cost = cost_of(configuration.network, configuration.patch_size, 1, self.model.labels.outputs)
        fitting = int(_BATCH_VALUES[self.runtime.kind] / cost.values)
        # torch leaves oneDNN for a much slower convolution when a batch holds one small input.
        return max(fitting, 2 if cost.values < 1e8 else 1)

    @torch.inference_mode()
    def logits(self, tiles: Tensor) -> Tensor:
        first, *others = (self.runtime.run(network, tiles)[0] for network in self.networks)
        return sum(others, first) / len(self.networks)

    @torch.inference_mode()
    def __call__(self, scan: Volume, on_progress: Callable[[float], None] | None = None) -> np.ndarray:
        """The mask, on the scan's canonical grid and with the user's label values."""
        labels, configuration = self.model.labels, self.model.configuration
        if _is_blank(scan):
            return np.zeros(scan.grid.shape, labels.mask_values.dtype)
        image, frame = preprocess(scan, self.model.preparation, configuration, labels.outputs)
        scores = sliding_window(
            self.logits,
            image,
            configuration.patch_size,
            overlap=configuration.window.overlap,
            mirror_axes=configuration.window.mirror_axes if self.mirror else (),
            batch_size=self.batch_size,
            on_progress=on_progress,
        )
        if not scores.sum().isfinite():
            raise AutosegError(f"The network's output for {scan.path} is not finite. Try --precision fp32.")
        if configuration.recipe.soft_labels:
            # Trained on the share of a voxel that each label fills, it has its boundary where shares are equal.
            scores = scores.sigmoid_().sub_(0.5) if labels.has_regions else scores.softmax(0)
        return frame.mask_out(scores, labels.mask_values, regions=labels.has_regions)

    def check_intensities(self, scan: Volume) -> None:
        """Refuses what a CT model would turn into a plausible but wrong mask."""
        for channel, values in zip(self.model.preparation.channels, scan.data, strict=True):
            if channel.expects_negatives and values.min() >= FAT_HU and not _is_blank(scan):
                raise AutosegError(
                    f"{scan.path} has intensities from {values.min():g} to {values.max():g}, but the model "
                    "was trained on CT in Hounsfield units, which go well below zero. Give the original CT, not "
                    "an MR or a windowed copy, or insist with --skip-intensity-check."
                )


def _is_blank(scan: Volume) -> bool:
    return all(channel.min() == channel.max() for channel in scan.data)
