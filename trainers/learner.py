"""A network with its optimiser: one training step, and the checkpoint that holds it all."""

from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from autoseg.errors import AutosegError
from autoseg.networks.devices import Runtime
from autoseg.plans.model import Model
from autoseg.plans.record import Record
from autoseg.storage.model import build_network, save_tensors
from autoseg.trainers.batches import Batch
from autoseg.trainers.loss import supervised_loss
from autoseg.trainers.optimisers import Optimiser


class Position(Record):
    """How far a run has come, summed over every time that it was resumed."""

    format_version: Literal[1] = 1
    steps: int = 0
    done: float = 0.0  # the share of the schedule
    seconds: float = 0.0
    step_seconds: float = 0.0
    loading_seconds: float = 0.0
    loss_scale: float = 2.0**16  # for fp16


class Learner:
    def __init__(self, model: Model, runtime: Runtime, checkpoint: Path) -> None:
        """Takes up the checkpoint if there is one."""
        self._model, self._runtime, self._checkpoint = model, runtime, checkpoint
        recipe = model.configuration.recipe
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(model.seed)
            self.network = build_network(model)
            self.network.initialise(recipe.foreground_logit, background_first=not model.labels.has_regions)
        runtime.place(self.network)
        self._optimiser: Any = Optimiser(self.network, recipe)
        self.start = self._restore() if checkpoint.exists() else Position()
        self._scaler = torch.GradScaler(runtime.kind, self.start.loss_scale, enabled=runtime.precision == "fp16")

    def step(self, batch: Batch, rate_factor: float) -> Tensor:
        """Learns from the batch, and returns its loss."""
        recipe = self._model.configuration.recipe
        logits = self._runtime.run(self.network, batch.images, recipe.supervised_levels)
        loss = supervised_loss(logits, batch.targets, batch.counted, self._model)
        self.network.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimiser)
        if recipe.gradient_clip:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), recipe.gradient_clip)
        self._scaler.step(self._optimiser, recipe.learning_rate * rate_factor)
        self._scaler.update()
        return loss.detach()

    def is_finite(self) -> bool:
        return bool(torch.stack([parameter.detach().sum() for parameter in self.network.parameters()]).isfinite().all())

    def _tensors(self) -> dict[str, Tensor]:
        return self.network.state_dict() | self._optimiser.state

    def save(self, position: Position) -> None:
        if self._scaler.is_enabled():
            position = position.but(loss_scale=self._scaler.get_scale())
        save_tensors(self._checkpoint, self._tensors(), {"position": position.model_dump_json()})

    def _restore(self) -> Position:
        try:
            with safe_open(self._checkpoint, "pt") as file:
                for name, tensor in self._tensors().items():
                    tensor.copy_(file.get_tensor(name))
                return Position.model_validate_json(file.metadata()["position"])
        except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
            raise AutosegError(
                f"{self._checkpoint} is damaged, or from a later autoseg ({str(error).splitlines()[0]}). "
                "Move it away to train this fold from the start."
            ) from error
