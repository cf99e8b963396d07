"""A network with its optimiser: one training step, and the checkpoint that holds it all."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from autoseg.networks.devices import Runtime
from autoseg.networks.unet import UNet
from autoseg.plans.model import Model, Position
from autoseg.storage.model import build_network, save_tensors
from autoseg.storage.workspace import Run
from autoseg.trainers.batches import Batch
from autoseg.trainers.loss import supervised_loss
from autoseg.trainers.optimisers import Optimiser
from autoseg.trainers.saliency import saliency_loss


class Learner:
    def __init__(self, model: Model, runtime: Runtime, run: Run, class_weights: Sequence[float] | None = None) -> None:
        """Takes up the run's checkpoint if there is one."""
        self._model, self._runtime, self._run = model, runtime, run
        self._class_weights = torch.tensor(class_weights, device=runtime.kind) if class_weights else None
        recipe = model.configuration.recipe
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(model.seed)
            self.network = build_network(model)
            for module in self.network.modules():
                if isinstance(module, UNet):
                    module.initialise(recipe.foreground_logit, background_first=not model.learnt.has_regions)
        runtime.place(self.network)
        self._optimiser: Any = Optimiser(self.network, recipe)
        self.start = self._restore() if run.checkpoint_file.exists() else Position()
        self._scaler = torch.GradScaler(runtime.kind, self.start.loss_scale, enabled=runtime.precision == "fp16")

    def step(self, batch: Batch, rate_factor: float, done: float = 0.0) -> Tensor:
        """Learns from the batch, with that share of the run done, and returns its loss."""
        recipe = self._model.configuration.recipe
        if saliency := self._model.configuration.saliency:
            loss = saliency_loss(self.network, batch, done, self._model, saliency, self._runtime)
        else:
            logits = self._runtime.run(self.network, batch.images, recipe.supervised_levels)
            loss = supervised_loss(logits, batch.targets, batch.counted, self._model, self._class_weights)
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
        save_tensors(self._run.checkpoint_file, self._tensors(), {"position": position.model_dump_json()})

    def _restore(self) -> Position:
        try:
            with safe_open(self._run.checkpoint_file, "pt") as file:
                for name, tensor in self._tensors().items():
                    tensor.copy_(file.get_tensor(name))
        except (SafetensorError, RuntimeError) as error:
            raise self._run.damaged(error) from error
        return self._run.position()
