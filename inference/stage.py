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
from autoseg.inference.scouting import is_unsettled
from autoseg.inference.window import SlidingWindow
from autoseg.networks.cost import cost_of
from autoseg.plans.configuration import Window
from autoseg.plans.model import ModelSpec
from autoseg.runtime.devices import Runtime
from autoseg.runtime.engines import Forward, engines_for

OnProgress = Callable[[float], None] | None
# Feature-map values in a batch of tiles: what stays near a CPU's caches, and what fills a GPU.
_BATCH_VALUES = {"cpu": 2e7, "mps": 1e8, "cuda": 5e8}
_SURE = 10.0  # a logit


class NotFiniteError(AutosegError):
    pass


@dataclass(frozen=True)
class Stage:
    """Averages networks that are already on the runtime's device. They must not learn while it is in use."""

    model: ModelSpec
    networks: Sequence[nn.Module]
    runtime: Runtime
    mirror: bool = True
    fast: bool = False
    coarse_to_fine: bool | None = None  # by default, only if the window is scouted
    int8: bool = False  # where the processor gains from it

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
    def _engines(self) -> list[Forward]:
        return engines_for(
            self.networks, self.runtime, self._values(self.model.configuration.patch_size), int8=self.int8
        )

    def forwards(self, part: str = "") -> list[Forward]:
        """Returns the networks, or their modules named `part`, as functions. A coarse mask is the last channel."""
        modules = [network.get_submodule(part) for network in self.networks]
        forwards = engines_for(modules, self.runtime) if part else self._engines
        if not (count := self.model.configuration.method.previous_channels(self.model.labels)):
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
        """Returns the logits of the whole image. Outside a `roi` they say background."""
        patch, outputs = patch or self.model.configuration.patch_size, self.model.learnt.outputs
        # The probabilities of a part feed further rounds, so even the low ones count.
        refines = not part and (self.window.scouted if self.coarse_to_fine is None else self.coarse_to_fine)
        unsettled = partial(is_unsettled, regions=self.model.learnt.has_regions) if refines else None
        window = SlidingWindow(
            self.forwards(part), outputs, patch, self.window, self.batch_size(patch), self.runtime.kind, unsettled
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
        """Returns the logits of one voxel that is sure to be background."""
        logits = torch.full((self.model.learnt.outputs, 1, 1, 1), -_SURE)
        logits[0] = -_SURE if self.model.learnt.has_regions else _SURE
        return logits

    def probabilities(self, logits: LogitStream) -> LogitStream:
        """Returns probabilities. A half is taken off those of regions, so that a sum of them is decided by its sign."""
        return logits.map(lambda chunk: chunk.sigmoid() - 0.5 if self.model.learnt.has_regions else chunk.softmax(0))

    def to_resample(self, logits: LogitStream) -> LogitStream:
        """Returns what to interpolate. With soft labels, a boundary lies where the probabilities are equal."""
        return self.probabilities(logits) if self.model.configuration.soft_labels else logits
