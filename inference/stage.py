"""The networks of one stage, as a function from a preprocessed image to scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from autoseg.errors import AutosegError
from autoseg.images.label_maps import one_hot_last
from autoseg.inference.window import sliding_window
from autoseg.networks.cost import cost_of
from autoseg.networks.devices import Runtime
from autoseg.plans.handover import CoarseLabels
from autoseg.plans.model import Model

OnProgress = Callable[[float], None] | None
# Feature-map values in a batch of tiles: what stays near a CPU's caches, and what fills a GPU.
_BATCH_VALUES = {"cpu": 2e7, "mps": 1e8, "cuda": 5e8}
_SURE = 10.0  # a logit


class NotFiniteError(AutosegError):
    pass


@dataclass(frozen=True)
class Stage:
    """The networks, already placed on the runtime's device, are averaged as an ensemble."""

    model: Model
    networks: Sequence[nn.Module]
    runtime: Runtime
    mirror: bool = True

    def batch_size(self, patch: Sequence[int]) -> int:
        cost = cost_of(self.model.configuration.network, patch, 1, self.model.learnt.outputs)
        fitting = int(_BATCH_VALUES[self.runtime.kind] / cost.values)
        # torch leaves oneDNN for a much slower convolution when a batch holds one small input.
        return max(fitting, 2 if cost.values < 1e8 else 1)

    @torch.inference_mode()
    def logits(self, tiles: Tensor, part: str = "") -> Tensor:
        """Of the networks, or of their modules named `part`. A coarse mask comes as the tiles' last channel."""
        if isinstance(self.model.configuration.handover, CoarseLabels):
            tiles = one_hot_last(tiles.to(self.runtime.kind), len(self.model.labels.mask_values) - 1)
        first, *others = (self.runtime.run(network.get_submodule(part), tiles)[0] for network in self.networks)
        return sum(others, first) / len(self.networks)

    @torch.inference_mode()
    def sweep(
        self,
        image: Tensor,
        *,
        region: np.ndarray | None = None,
        part: str = "",
        patch: Sequence[int] | None = None,
        on_progress: OnProgress = None,
    ) -> Tensor:
        """Logits of the whole image. Outside a `region` they say background."""
        configuration = self.model.configuration
        patch = patch or configuration.patch_size
        logits = sliding_window(
            lambda tiles: self.logits(tiles, part),
            image,
            patch,
            overlap=configuration.window.overlap,
            mirror_axes=configuration.window.mirror_axes if self.mirror else (),
            batch_size=self.batch_size(patch),
            region=region,
            on_progress=on_progress,
        )
        if not logits.sum().isfinite():
            raise NotFiniteError("The network's output is not finite. Try --precision fp32.")
        if region is not None:
            torch.where(torch.from_numpy(region), logits, self.background(), out=logits)
        return logits

    def background(self) -> Tensor:
        """The logits of one voxel that is sure to be background."""
        logits = torch.full((self.model.learnt.outputs, 1, 1, 1), -_SURE)
        logits[0] = -_SURE if self.model.learnt.has_regions else _SURE
        return logits

    def shares(self, logits: Tensor) -> Tensor:
        """Probabilities. Those of regions are less a half, so that they too can be summed and then decided."""
        return logits.sigmoid().sub_(0.5) if self.model.learnt.has_regions else logits.softmax(0)

    def to_resample(self, logits: Tensor) -> Tensor:
        """Trained on the share of a voxel that each label fills, a network has its boundary where shares are equal."""
        return self.shares(logits) if self.model.configuration.recipe.soft_labels else logits
