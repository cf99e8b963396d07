"""The networks of one stage, as a function from a preprocessed image to scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from autoseg.core.errors import AutosegError
from autoseg.images.label_maps import one_hot_last
from autoseg.images.logit_stream import LogitStream
from autoseg.inference.window import Forward, SlidingWindow
from autoseg.networks.cost import cost_of
from autoseg.networks.unet import UNet
from autoseg.plans.configuration import Window
from autoseg.plans.model import ModelSpec
from autoseg.runtime.devices import Runtime
from autoseg.runtime.slabs import Recycler, SlabUNet, suits_slabs

OnProgress = Callable[[float], None] | None
# Feature-map values in a batch of tiles: what stays near a CPU's caches, and what fills a GPU.
_BATCH_VALUES = {"cpu": 2e7, "mps": 1e8, "cuda": 5e8}
_SLAB_VALUES = 2e7  # a tile's, from which a CPU is quicker slab by slab
_SURE = 10.0  # a logit


class NotFiniteError(AutosegError):
    pass


@dataclass(frozen=True)
class Stage:
    """The networks, already placed on the runtime's device, are averaged. They must not learn while it is in use."""

    model: ModelSpec
    networks: Sequence[nn.Module]
    runtime: Runtime
    mirror: bool = True
    fast: bool = False

    @property
    def window(self) -> Window:
        config = self.model.configuration
        if self.fast:
            return config.window.hurried(config.patch_size)
        return config.window if self.mirror else config.window.replace(mirror_axes=())

    def _values(self, patch: Sequence[int]) -> int:
        return cost_of(self.model.configuration.network, patch, 1, self.model.learnt.outputs).values

    def batch_size(self, patch: Sequence[int]) -> int:
        values = self._values(patch)
        # torch leaves oneDNN for a much slower convolution when a batch holds one small input.
        return max(int(_BATCH_VALUES[self.runtime.kind] / values), 2 if values < 1e8 else 1)

    @cached_property
    def _in_slabs(self) -> list[Forward]:
        """Nothing, where the networks are as quick as they stand."""
        if self._values(self.model.configuration.patch_size) < _SLAB_VALUES or not suits_slabs(self.runtime):
            return []
        recycler = Recycler()
        return [SlabUNet(each, self.runtime.dtype, recycler) for each in self.networks if isinstance(each, UNet)]

    def forwards(self, part: str = "") -> list[Forward]:
        """Of the networks, or of their modules named `part`. A coarse mask comes as the tiles' last channel."""
        forwards = self._in_slabs or [partial(self.runtime.infer, each.get_submodule(part)) for each in self.networks]
        if not (count := self.model.configuration.guides(self.model.labels)):
            return forwards

        def guided(forward: Forward, tiles: Tensor) -> Tensor:
            return forward(one_hot_last(tiles.to(self.runtime.kind), count))

        return [partial(guided, forward) for forward in forwards]

    def sweep(
        self,
        image: Tensor,
        *,
        roi: np.ndarray | None = None,
        part: str = "",
        patch: Sequence[int] | None = None,
        on_progress: OnProgress = None,
    ) -> LogitStream:
        """Logits of the whole image. Outside a `roi` they say background."""
        patch, outputs = patch or self.model.configuration.patch_size, self.model.learnt.outputs
        window = SlidingWindow(
            self.forwards(part), outputs, patch, self.window, self.batch_size(patch), self.runtime.kind
        )
        logits = window(image, roi, on_progress)

        def chunks(axis: int) -> Iterator[Tensor]:
            start = 0
            for chunk in logits.chunks(axis):
                if not chunk.sum().isfinite():
                    raise NotFiniteError("The network's output is not finite. Try --precision fp32.")
                if roi is not None:
                    inside = torch.from_numpy(roi).narrow(axis, start, chunk.shape[axis + 1])
                    chunk = torch.where(inside, chunk, self.background())
                start += chunk.shape[axis + 1]
                yield chunk

        return replace(logits, chunks=chunks)

    def background(self) -> Tensor:
        """The logits of one voxel that is sure to be background."""
        logits = torch.full((self.model.learnt.outputs, 1, 1, 1), -_SURE)
        logits[0] = -_SURE if self.model.learnt.has_regions else _SURE
        return logits

    def probabilities(self, logits: LogitStream) -> LogitStream:
        """Probabilities. Those of regions are less a half, so that they too can be summed and then decided."""
        return logits.map(lambda chunk: chunk.sigmoid() - 0.5 if self.model.learnt.has_regions else chunk.softmax(0))

    def to_resample(self, logits: LogitStream) -> LogitStream:
        """Trained on the share of a voxel that each label fills, a network has its boundary where shares are equal."""
        return self.probabilities(logits) if self.model.configuration.soft_labels else logits
