"""A network with its optimiser: one training step, and the checkpoint that holds it all."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from autoseg.networks.backbone import Backbone
from autoseg.networks.catalogue import build_network
from autoseg.plans.model import TrainingSpec, TrainState
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import save_tensors
from autoseg.storage.workspace import Run
from autoseg.trainers.distributed import SINGLE_PROCESS, DistributedContext
from autoseg.trainers.final_weights import final_weights_for
from autoseg.trainers.handovers import training_for
from autoseg.trainers.handovers.base import Step
from autoseg.trainers.loss import Batch
from autoseg.trainers.optimisers import Optimiser

_COMPILE_SECONDS, _COMPILE_STEPS = 1800, 10_000  # compiling takes minutes, which only a long run wins back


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
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        recipe, self.network = model.configuration.recipe, first_network(model)
        if dist.world_size > 1 and runtime.kind == "cuda":
            self.network = nn.SyncBatchNorm.convert_sync_batchnorm(self.network)
        runtime.place(self.network)
        self._optimiser: Any = Optimiser(self.network, recipe)
        self.final_weights = final_weights_for(self.network, recipe)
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
        step = Step(self.model, self.network, self._forward, self.runtime, self.dist, self._class_weights)
        return training_for(self.model.configuration).loss(step, batch, done)

    @torch.no_grad()
    def loss_on(self, batches: Iterable[Batch], done: float) -> float:
        """Returns the mean loss, without learning."""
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
        return self.network.state_dict() | self._optimiser.state | self.final_weights.state

    def save(self, state: TrainState, *, background: bool = False) -> None:
        """Writes the checkpoint. In the `background` it writes a copy, and `finish_saving` raises what went wrong."""
        self.finish_saving()
        if self._scaler.is_enabled():
            state = state.replace(loss_scale=self._scaler.get_scale())
        queued = self.runtime.kind == "cuda"  # so that the host waits once, and not for each tensor
        tensors = {
            name: tensor.to("cpu", non_blocking=queued, copy=background) for name, tensor in self._tensors().items()
        }
        self.runtime.synchronise()
        write = partial(save_tensors, self.run.checkpoint_file, tensors, {"position": state.model_dump_json()})
        if background:
            self._saving = self._writer.submit(write)
        else:
            write()

    def finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def go_back(self) -> TrainState:
        """Restores the last checkpoint, or else the first weights."""
        if self._run and self._run.checkpoint_file.exists():
            return self._restore(self._run)
        self.network.load_state_dict(first_network(self.model).state_dict())
        for tensor in (self._optimiser.state | self.final_weights.state).values():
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
