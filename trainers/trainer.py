"""A network with its optimiser: one training step, and the checkpoint that holds it all."""

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from autoseg.networks.backbone import Backbone
from autoseg.plans.model import TrainingSpec, TrainState
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import build_network, save_tensors
from autoseg.storage.workspace import Run
from autoseg.trainers.batches import Batch
from autoseg.trainers.distributed import SINGLE_PROCESS, DistributedContext
from autoseg.trainers.final_weights import Keeper
from autoseg.trainers.loss import skeleton_recall, supervised_loss
from autoseg.trainers.optimisers import Optimiser
from autoseg.trainers.saliency import saliency_loss

_COMPILE_SECONDS, _COMPILE_STEPS = 1800, 10_000  # compiling takes minutes, which only a long run wins back


class _Objective(nn.Module):
    """From a batch to the whole team's loss. It is a module so that DDP can wrap it, whichever networks it calls."""

    def __init__(self, network: nn.Module, loss: Callable[[Batch, float], Tensor]) -> None:
        super().__init__()
        self.network, self.forward = network, loss


def compiles(model: TrainingSpec, runtime: Runtime) -> bool:
    """A saliency stage's crops change their shape at every step, and compartments their network."""
    long = (model.length.seconds or 0) >= _COMPILE_SECONDS or (model.length.steps or 0) >= _COMPILE_STEPS
    steady = not (model.configuration.saliency or model.configuration.is_split)
    return long and runtime.kind == "cuda" and steady and find_spec("triton") is not None


def first_network(model: TrainingSpec) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(model.seed)
        network = build_network(model)
        for module in network.modules():
            if isinstance(module, Backbone):
                logit = model.configuration.recipe.foreground_logit
                module.initialise(logit, background_first=not model.learnt.has_regions)
    return network


class Trainer:
    def __init__(
        self,
        model: TrainingSpec,
        runtime: Runtime,
        run: Run | None,
        class_weights: Sequence[float] | None = None,
        dist: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        """Takes up the run's checkpoint if there is one."""
        self.model, self.runtime, self.dist, self._run = model, runtime, dist, run
        self._class_weights = torch.tensor(class_weights, device=runtime.kind) if class_weights else None
        recipe, self.network = model.configuration.recipe, first_network(model)
        if dist.world_size > 1 and runtime.kind == "cuda":
            self.network = nn.SyncBatchNorm.convert_sync_batchnorm(self.network)
        runtime.place(self.network)
        self._optimiser: Any = Optimiser(self.network, recipe)
        self.keeper = Keeper(self.network, recipe)
        self.start = self._restore(run) if run and run.checkpoint_file.exists() else TrainState()
        self._scaler = torch.GradScaler(runtime.kind, self.start.loss_scale, enabled=runtime.precision == "fp16")
        self._forward: Callable[..., list[Tensor]] = self.network
        if compiles(model, runtime):
            self._forward = torch.compile(self.network, dynamic=False)
            torch._dynamo.config.suppress_errors = True  # on a card that is too old, or without a C compiler
        self._objective: Callable[[Batch, float], Tensor] = self._loss
        if dist.world_size > 1:
            objective = _Objective(self.network, self._loss)
            self._objective = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)

    @property
    def run(self) -> Run:
        assert self._run
        return self._run

    def _loss(self, batch: Batch, done: float) -> Tensor:
        model = self.model
        if model.configuration.saliency:
            return saliency_loss(self.network, batch, done, model, self.runtime, self.dist)
        logits = self.runtime.run(self._forward, batch.images, model.configuration.recipe.supervised_levels)
        logits = batch.judged(logits)
        loss = supervised_loss(logits, batch.targets, batch.loss_mask, model, self._class_weights, self.dist)
        if batch.skeletons is None:
            return loss
        recall = skeleton_recall(logits[0], batch.targets * batch.skeletons, model, self.dist)
        return loss + model.configuration.recipe.skeleton_weight * (1 - recall)

    @torch.no_grad()
    def loss_on(self, batches: Iterable[Batch], done: float) -> float:
        """The mean, without learning."""
        self.network.eval()
        return float(torch.stack([self._loss(batch, done) for batch in batches]).mean())

    def step(self, batch: Batch, rate_factor: float, done: float = 0.0) -> Tensor:
        """Learns from this process's part of the batch, with that share of the run done, and returns the loss."""
        recipe = self.model.configuration.recipe
        self.network.zero_grad()
        if not self.network.training:
            self.network.train()
        with torch.random.fork_rng(devices=[]):
            if self.model.configuration.network.dropout:  # a resumed run must draw the same
                torch.manual_seed(batch.seed + self.dist.rank)
            loss = self._objective(batch, done)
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
        return self.network.state_dict() | self._optimiser.state | self.keeper.state

    def save(self, state: TrainState) -> None:
        if self._scaler.is_enabled():
            state = state.replace(loss_scale=self._scaler.get_scale())
        save_tensors(self.run.checkpoint_file, self._tensors(), {"position": state.model_dump_json()})

    def go_back(self) -> TrainState:
        """To the last checkpoint, or else to the start."""
        if self._run and self._run.checkpoint_file.exists():
            return self._restore(self._run)
        self.network.load_state_dict(first_network(self.model).state_dict())
        for tensor in (self._optimiser.state | self.keeper.state).values():
            tensor.zero_()
        return TrainState()

    def _restore(self, run: Run) -> TrainState:
        try:
            with safe_open(run.checkpoint_file, "pt") as file:
                for name, tensor in self._tensors().items():
                    tensor.copy_(file.get_tensor(name))
        except (SafetensorError, RuntimeError) as error:
            raise run.damaged(error) from error
        return run.train_state()
