"""A network with its optimiser: one training step, and what its checkpoint holds."""

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from autoseg.networks.backbone import Backbone
from autoseg.networks.catalogue import build_network
from autoseg.networks.norm import pace_batch_norms
from autoseg.plans.model import TrainingSpec
from autoseg.runtime.devices import Runtime
from autoseg.storage.workspace import Run
from autoseg.trainers.checkpoints import Checkpointed
from autoseg.trainers.distributed import SINGLE_PROCESS, DistributedContext
from autoseg.trainers.final_weights import final_weights_for
from autoseg.trainers.handovers import training_for
from autoseg.trainers.handovers.base import Step
from autoseg.trainers.loss import Batch
from autoseg.trainers.optimisers import Optimiser
from autoseg.trainers.replay import Replayer

_COMPILE_SECONDS, _COMPILE_STEPS = 1800, 10_000  # compiling takes minutes, which only a long run wins back
_RECORDED_PACE = 0.25  # each pace of batch norm takes a recording, so there is only this one and the least


class _Objective(nn.Module):
    """The loss of a batch, as a module so that DDP can wrap it, whichever networks it calls."""

    def __init__(self, network: nn.Module, loss: Callable[[Batch, float], Tensor]) -> None:
        super().__init__()
        self.network, self.forward = network, loss


def compiles(model: TrainingSpec, runtime: Runtime) -> bool:
    """Returns whether to use torch.compile. Of several networks, which one runs and on what shape would vary."""
    long = (model.length.seconds or 0) >= _COMPILE_SECONDS or (model.length.steps or 0) >= _COMPILE_STEPS
    return long and runtime.kind == "cuda" and model.configuration.is_single_network and find_spec("triton") is not None


def first_network(model: TrainingSpec) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(model.seed)
        network = build_network(model)
        for module in network.modules():
            if isinstance(module, Backbone):
                logit = model.configuration.recipe.foreground_logit
                module.initialise(logit, background_first=not model.learnt.has_regions)
    return network


class Trainer(Checkpointed):
    def __init__(
        self,
        model: TrainingSpec,
        runtime: Runtime,
        run: Run | None,
        class_weights: Sequence[float] | None = None,
        dist: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        """Takes up the run's checkpoint if there is one."""
        self.model = model
        self._class_weights = torch.tensor(class_weights, device=runtime.kind) if class_weights else None
        recipe, self.network = model.configuration.recipe, first_network(model)
        if dist.world_size > 1 and runtime.kind == "cuda":
            self.network = nn.SyncBatchNorm.convert_sync_batchnorm(self.network)
        runtime.place(self.network)
        self._optimiser: Any = Optimiser(self.network, recipe)
        self.final_weights = final_weights_for(self.network, recipe)
        super().__init__(self.network, runtime, run, dist)
        self._forward: Callable[..., list[Tensor]] = self.network
        if compiles(model, runtime):
            self._forward = torch.compile(self.network, dynamic=False)
            torch._dynamo.config.suppress_errors = True  # on a card that is too old, or without a C compiler
        self._objective: Callable[[Batch, float], Tensor] = self._loss
        if dist.world_size > 1:
            objective = _Objective(self.network, self._loss)
            self._objective = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
        replays = runtime.kind == "cuda" and dist.world_size == 1 and model.configuration.repeats_its_step
        self._replayer = Replayer() if replays else None

    def _loss(self, batch: Batch, done: float) -> Tensor:
        step = Step(self.model, self.network, self._forward, self.runtime, self.dist, self._class_weights)
        return training_for(self.model.configuration).loss(step, batch, done)

    @torch.no_grad()
    def loss_on(self, batches: Iterable[Batch], done: float) -> float:
        """Returns the mean loss, without learning."""
        self.network.eval()
        return float(torch.stack([self._loss(batch, done) for batch in batches]).mean())

    def step(self, batch: Batch, rate_factor: float, done: float = 0.0) -> Tensor:
        """Learns from this process's part of the batch, with that share of the run done, and returns the loss."""
        rate, pace = self.model.configuration.recipe.learning_rate * rate_factor, None
        if not self.network.training:
            self.network.train()
        # A compiled network would be compiled again for each momentum, and its run is long enough for the least.
        if self.model.configuration.network.norm == "batch" and self._forward is self.network:
            pace = rate_factor if not self._replayer else _RECORDED_PACE * (rate_factor > _RECORDED_PACE)
            pace_batch_norms(self.network, pace)
        if self._replayer:
            return self._replayer(self._learn, batch, rate, pace)
        with torch.random.fork_rng(devices=[]):
            if self.model.configuration.network.dropout:  # a resumed run must draw the same
                torch.manual_seed(batch.seed + self.dist.rank)
            return self._learn(batch, rate, done)

    def _learn(self, batch: Batch, rate: float | Tensor, done: float = 0.0) -> Tensor:
        self.network.zero_grad()
        loss = self._objective(batch, done)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimiser)
        if clip := self.model.configuration.recipe.gradient_clip:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), clip)
        self._scaler.step(self._optimiser, rate)
        self._scaler.update()
        return loss.detach()

    def _tensors(self) -> dict[str, Tensor]:
        return self.network.state_dict() | self._optimiser.state | self.final_weights.state

    def _reset(self) -> None:
        self.network.load_state_dict(first_network(self.model).state_dict())
        for tensor in (self._optimiser.state | self.final_weights.state).values():
            tensor.zero_()
